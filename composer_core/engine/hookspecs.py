"""The whole extension surface: the loop's events, and the places where a package extends the framework.

Events reach only what is handed to the Trainer. Extensions are found in the entry-point group ``composer.hooks``,
each under the name of the hook that it implements. Commands, like methods, models and devices, need no hook: they are
entry points of their own group.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from pathlib import Path

    from torch import Tensor, nn

    from composer_core.checkpoint import Folder
    from composer_core.device import Device
    from composer_core.logger import Logger
    from composer_core.parallel import Parallelism
    from composer_core.state import State

PROJECT = "composer"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class ExtensionHooks:
    """What an installed package can add. A provider returns ``None`` to pass, and may omit arguments."""

    @hookspec(firstresult=True)
    def choose_device(self) -> Device | None:
        """Return the device for a Trainer that names none, if its hardware is present. The fallback is the CPU."""

    @hookspec(firstresult=True)
    def parallelize(self, config: Mapping[str, Any]) -> Parallelism | None:
        """Return the strategy that ``parallelism_config`` asks for. The core itself offers DDP."""

    @hookspec(firstresult=True)
    def read_shards(self, files: Mapping[str, Path], tensors: Mapping[str, Tensor]) -> bool | None:
        """Fill ``tensors``, whole or this rank's parts, from ``Parallelism.write_shards``'s files, and return true."""

    @hookspec(firstresult=True)
    def open_folder(self, url: str) -> Folder | None:
        """Return the checkpoint folder at a URL such as ``s3://bucket/run``."""

    @hookspec(firstresult=True)
    def read_foreign_checkpoint(self, path: Path) -> dict[str, Any] | None:
        """Return the model weights, by name, in another library's checkpoint, without running code from it."""

    @hookspec
    def can_export(self, save_format: str, options: Mapping[str, Any]) -> bool | None:
        """Say whether your ``export_model``, which needs this hook, writes the format. Raise for a bad option."""

    @hookspec(firstresult=True)
    def export_model(
        self, model: nn.Module, save_format: str, save_path: str, sample_input: Any, options: Mapping[str, Any]
    ) -> str | None:
        """Write ``model``, which is in eval mode and holds its evaluation weights, and return where it went."""

    @hookspec
    def surgery_policies(self, method: str) -> Mapping[Any, Callable[..., Any]] | None:
        """Teach the method of this registered name new layer classes. Its README gives the keys and the callables."""


class EventHooks:
    """The loop's events. Subclass ``Callback``, or mark methods of any object with ``@hookimpl``."""

    def init(self, state: State, logger: Logger) -> None:
        """The Trainer is being built and the model is not yet on its device. The place for surgery."""

    def before_load(self, state: State, logger: Logger) -> None:
        """The model is on its device and a checkpoint, if there is one, is about to be applied."""

    def after_load(self, state: State, logger: Logger) -> None:
        """The checkpoint, if there was one, has been applied."""

    def fit_start(self, state: State, logger: Logger) -> None:
        """The data and the duration are known and no step has run. The place to check settings."""

    def epoch_start(self, state: State, logger: Logger) -> None:
        """An epoch begins. A run resumed inside an epoch does not repeat this event."""

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """A batch is about to be fetched."""

    def after_dataloader(self, state: State, logger: Logger) -> None:
        """``state.batch`` is on the device. The place to augment it or to select rows."""

    def batch_start(self, state: State, logger: Logger) -> None:
        """The learning rates of this batch are set and no gradient work has begun."""

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """``state.batch`` is about to be split into microbatches. The place to mix samples."""

    def before_forward(self, state: State, logger: Logger) -> None:
        """``state.batch`` is one microbatch."""

    def after_forward(self, state: State, logger: Logger) -> None:
        """``state.outputs`` is set."""

    def before_loss(self, state: State, logger: Logger) -> None:
        """The model's loss is about to be computed."""

    def after_loss(self, state: State, logger: Logger) -> None:
        """``state.loss`` is the microbatch's mean loss."""

    def before_backward(self, state: State, logger: Logger) -> None:
        """The loss is about to be differentiated."""

    def after_backward(self, state: State, logger: Logger) -> None:
        """The microbatch's gradients have been added."""

    def after_train_batch(self, state: State, logger: Logger) -> None:
        """The gradients are complete, exchanged and unscaled, and the optimizers have not stepped."""

    def batch_end(self, state: State, logger: Logger) -> None:
        """The optimizers have stepped and the clock has advanced. The rates are still this batch's."""

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        """The batch and any evaluation after it are done. A checkpoint may be written."""

    def epoch_end(self, state: State, logger: Logger) -> None:
        """The data has run out and the epoch count has advanced."""

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        """The epoch and any evaluation after it are done. A checkpoint may be written."""

    def fit_end(self, state: State, logger: Logger) -> None:
        """Training and the final evaluation are done."""

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        """``Trainer.eval`` was called."""

    def eval_before_all(self, state: State, logger: Logger) -> None:
        """A round of one or more evaluators begins, with the evaluation weights in the model."""

    def eval_start(self, state: State, logger: Logger) -> None:
        """One evaluator begins; ``state.dataloader_label`` names it."""

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        """``state.batch`` is an evaluation batch, on the device."""

    def eval_before_forward(self, state: State, logger: Logger) -> None:
        """``state.batch`` is one evaluation microbatch."""

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        """``state.outputs`` is set."""

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        """The metrics have seen the batch."""

    def eval_end(self, state: State, logger: Logger) -> None:
        """The evaluator's results are in ``state.eval_scores``."""

    def eval_after_all(self, state: State, logger: Logger) -> None:
        """The round of evaluators is over."""

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        """``Trainer.eval`` is about to return."""

    def predict_start(self, state: State, logger: Logger) -> None:
        """``Trainer.predict`` was called."""

    def predict_batch_start(self, state: State, logger: Logger) -> None:
        """``state.batch`` is a batch to predict, on the device."""

    def predict_before_forward(self, state: State, logger: Logger) -> None:
        """The model is about to run."""

    def predict_after_forward(self, state: State, logger: Logger) -> None:
        """``state.outputs`` is set."""

    def predict_batch_end(self, state: State, logger: Logger) -> None:
        """The batch is done."""

    def predict_end(self, state: State, logger: Logger) -> None:
        """Every batch is done."""


for _name, _method in list(vars(EventHooks).items()):
    if not _name.startswith("_"):
        hookspec(_method)
