"""What every algorithm must do."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

from composer_core.basics.batches import tensors_in
from composer_core.basics.data_spec import DataSpec
from composer_core.basics.reproducibility import seed_all
from composer_core.engine.algorithm import Algorithm
from composer_core.engine.callback import Callback
from composer_core.engine.logger import Logger
from composer_core.engine.state import State
from composer_core.testing._ranks import on_ranks
from composer_core.testing._targets import is_right_for_any_target_or_refuses
from composer_core.testing._tasks import TASKS, MetaDevice, Task, as_test, assert_same_weights, weights_of
from composer_core.trainer import Trainer

# Python's own words for a call that does not fit a signature. They show through a wrapper that takes **kwargs.
_BAD_CALL = re.compile("unexpected keyword argument|multiple values for|takes no arguments")


@dataclass(frozen=True)
class _Case:
    make: Callable[..., Algorithm]
    task: Task
    invalid: Sequence[Mapping[str, Any]]

    def fit(self, **arguments: Any) -> Trainer:
        return self.task.fit(algorithms=[self.make()], **arguments)


def algorithm_suite(
    make: Callable[..., Algorithm], *, task: str | Task = "images", invalid: Sequence[Mapping[str, Any]] = ()
) -> Any:
    """Return a pytest test of all that the Trainer promises of a method.

    A method is excused only by declaring ``depends_on_microbatches`` or ``reads_from_device``, and never from exact
    resume. Compiling uses dynamo alone; set ``COMPOSER_TEST_COMPILE_BACKEND=inductor`` to generate code as well.

    Args:
        make: Builds the method with settings that take effect within 6 batches of 8: its class, or a partial.
        task: ``'images'``, ``'tokens'``, or a :class:`Task` of your own.
        invalid: Keyword arguments of ``make`` whose values must be refused before the first step.
    """
    checks = [
        takes_effect,
        the_same_seed_gives_the_same_run,
        resumes_exactly,
        microbatching_changes_nothing,
        leaves_the_data_alone,
        is_right_for_any_target_or_refuses,
        runs_in_bf16,
        runs_compiled,
        reads_nothing_from_the_device,
        refuses_bad_arguments,
        two_ranks_agree_and_resume_exactly,
    ]
    return as_test(checks, {"case": _Case(make, TASKS[task] if isinstance(task, str) else task, invalid)})


def _fingerprint(trainer: Trainer) -> Any:
    layers = [type(module) for module in trainer.state.model.modules()]
    return layers, [(tensor.stride(), tensor.tolist()) for tensor in tensors_in(weights_of(trainer))]


class _SameDropout(Callback):
    """Seeds each forward pass, or a method that only drew random numbers would change the run through dropout."""

    def before_forward(self, state: State, logger: Logger) -> None:
        seed_all(int(state.timestamp.batch))


def takes_effect(case: _Case, folder: Path) -> None:
    trainer = case.fit(callbacks=[_SameDropout()])
    changed = _fingerprint(trainer) != _fingerprint(case.task.fit(callbacks=[_SameDropout()]))
    assert changed, "The run is the same with and without the method."
    _assert_all_trained(trainer.state)


def _assert_all_trained(state: State) -> None:
    held = {weight for optimizer in state.optimizers for group in optimizer.param_groups for weight in group["params"]}
    left_out = [name for name, weight in state.model.named_parameters() if weight.requires_grad and weight not in held]
    assert not left_out, (
        f"No optimizer holds {left_out}, so they never train. Pass optimizers=state.optimizers to "
        "replace_module_classes, call update_params_in_optimizer, or freeze them."
    )


def the_same_seed_gives_the_same_run(case: _Case, folder: Path) -> None:
    assert_same_weights(case.fit(), case.fit())


def resumes_exactly(case: _Case, folder: Path) -> None:
    _resume_everywhere(case, folder)


def _resume_everywhere(case: _Case, folder: Path) -> dict[str, Any]:
    unbroken, saved = case.fit(), case.fit(save_folder=folder, save_interval="1ba")
    assert_same_weights(saved, unbroken)
    for checkpoint in saved.saved_checkpoints[:-1]:
        assert_same_weights(case.fit(load_path=checkpoint), unbroken)
    return weights_of(unbroken)


def microbatching_changes_nothing(case: _Case, folder: Path) -> None:
    split = case.fit(exact=True, device_train_microbatch_size=3)
    if case.make().depends_on_microbatches:
        _assert_finite(split)
    else:
        assert_same_weights(split, case.fit(exact=True), tolerance=1e-6)


def leaves_the_data_alone(case: _Case, folder: Path) -> None:
    handed_out = []

    def note(batch: Any) -> Any:
        handed_out.append((batch, copy.deepcopy(batch)))
        return batch

    case.fit(train_dataloader=DataSpec(case.task.trainer().state.train_dataloader, batch_transforms=note))
    for batch, before in handed_out:
        torch.testing.assert_close(list(tensors_in(batch)), list(tensors_in(before)), rtol=0, atol=0)


def runs_in_bf16(case: _Case, folder: Path) -> None:
    _assert_finite(case.fit(precision="amp_bf16"))


def _assert_finite(trainer: Trainer) -> None:
    assert all(tensor.isfinite().all() for tensor in tensors_in(weights_of(trainer))), "A weight is not finite."


def runs_compiled(case: _Case, folder: Path) -> None:
    torch.compiler.reset()
    backend = os.environ.get("COMPOSER_TEST_COMPILE_BACKEND", "eager")
    compiled = case.fit(compile_config={"backend": backend})
    _assert_finite(compiled)
    if backend == "eager":  # generated code draws other random numbers
        assert_same_weights(compiled, case.fit(), tolerance=1e-4)


def reads_nothing_from_the_device(case: _Case, folder: Path) -> None:
    if case.make().reads_from_device:
        with pytest.raises((RuntimeError, NotImplementedError)):  # or else the declaration is out of date
            case.fit(device=MetaDevice())
    else:
        assert all(tensor.is_meta for tensor in tensors_in(weights_of(case.fit(device=MetaDevice()))))


def refuses_bad_arguments(case: _Case, folder: Path) -> None:
    _refusal(case, {"no_such_argument": 1})
    for arguments in case.invalid:
        message = _refusal(case, arguments)
        assert not _BAD_CALL.search(message), f"{arguments} tests no value: {message}. Correct its keys in invalid=."


def _refusal(case: _Case, arguments: Mapping[str, Any]) -> str:
    trainer = None
    with pytest.raises((ValueError, TypeError)) as refusal:
        trainer = case.task.trainer(algorithms=[case.make(**arguments)])
        trainer.fit()
    assert trainer is None or trainer.state.timestamp.batch == 0, f"{arguments} was refused after the first step."
    return str(refusal.value)


def two_ranks_agree_and_resume_exactly(case: _Case, folder: Path) -> None:
    first, second = on_ranks(_resume_everywhere, case, folder)
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
