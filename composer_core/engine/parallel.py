"""How a model is spread over ranks: the interface, and the core's own strategy, DDP."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from composer_core import dist
from composer_core.string_enum import StringEnum
from composer_core.weights import plain_name

if TYPE_CHECKING:
    from pathlib import Path

    from composer_core.state import State

_DDP_PARAMETERS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_PARAMETERS else "broadcast_buffers"


class DDPSyncStrategy(StringEnum):
    """When DDP exchanges gradients."""

    SINGLE_AUTO_SYNC = "single_auto_sync"
    """Once per update, during the last microbatch's backward pass."""
    MULTI_AUTO_SYNC = "multi_auto_sync"
    """During every microbatch's backward pass."""
    FORCED_SYNC = "forced_sync"
    """Once per update, after the last backward pass."""


class Parallelism:
    """The places where a parallel strategy meets the Trainer. This base class is a single process.

    Attributes:
        lockstep: Whether every rank must make the same number of passes through the model.
        is_sharded: Whether a rank holds only its part of each parameter.
        saves_shards: Whether checkpoints keep those parts apart, through :meth:`write_shards`.
    """

    lockstep = False
    is_sharded = False
    saves_shards = False
    _leaves_buffers = False

    def place(self, state: State) -> None:
        """Put ``state.model`` on its device, whole or in parts. The optimizers are bound to it afterwards."""
        state.device.module_to_device(state.model)
        self.shard(state)

    def shard(self, state: State) -> None:
        """Split ``state.model`` in place, once :meth:`place` has moved all of it."""

    def attach(self, state: State, auto_microbatching: bool, several_losses: bool = False) -> None:
        """Get ready for a fit, after any checkpoint was restored. Several losses make a backward pass each."""

    def begin_update(self, state: State) -> None:
        """Get ready for one update's passes."""

    def exchange(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Return the context of one microbatch's forward and backward pass."""
        return contextlib.nullcontext()

    def forward(self, compute_loss: Callable[[], Any]) -> Any:
        """Run a microbatch's forward pass and loss, and return the loss."""
        return compute_loss()

    def finish_gradients(self, state: State) -> None:
        """Leave the mean of the ranks' gradients on each of them."""

    def share_buffers(self, state: State) -> None:
        """Give every rank the buffers of rank 0, and its averages of them, before an evaluation and when a fit ends."""
        if dist.get_world_size() > 1:
            buffers = saved_buffers(state.model)
            averages = [one[name] for one in state.weight_sets.values() for name in buffers if name in one]
            copy_from_rank_zero([*buffers.values(), *averages])

    def inference(self, state: State) -> contextlib.AbstractContextManager[Any]:
        """Return the context of an evaluation or a prediction, whose weights are already in the model."""
        return contextlib.nullcontext()

    def is_shard(self, tensor: Tensor) -> bool:
        """Whether this rank holds only a part of ``tensor``."""
        return False

    def gather(self, shard: Tensor) -> Tensor:
        """Return the whole of a sharded tensor. Every rank calls this."""
        return shard

    def split_like(self, whole: Tensor, parameter: Tensor | None) -> Tensor:
        """Return this rank's part of a saved tensor that belongs to ``parameter``; for a meta tensor, room for it."""
        return torch.empty_like(whole, device="cpu") if whole.is_meta else whole

    def write_shards(self, shards: Mapping[str, Tensor], directory: Path) -> list[str]:
        """Write this rank's parts for the ``read_shards`` hook, and return its files' names. Every rank calls this."""
        raise NotImplementedError(f"{type(self).__name__} sets saves_shards, so it must implement write_shards().")


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that checkpoints hold. The others are caches, whose shapes may differ between ranks."""
    saved = {plain_name(name) for name in model.state_dict()}
    return {plain_name(name): buffer for name, buffer in model.named_buffers() if plain_name(name) in saved}


@torch.no_grad()
def copy_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    """Overwrite parameters or buffers with rank 0's."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("A lazy layer has no weights to share between ranks yet. Run one batch through it first.")
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, src=0)
        if not tensor.is_contiguous() and not torch.equal(dense, tensor):  # an expanded constant cannot be written
            tensor.copy_(dense)


class _ForwardAndLoss(nn.Module):
    """Shows DDP the loss as well as the forward pass, since either may use parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_loss: Callable[[], Any]) -> Any:
        return compute_loss()


class DataParallel(Parallelism):
    """A whole model on every rank, through torch's ``DistributedDataParallel``, which takes ``options``."""

    def __init__(self, strategy: DDPSyncStrategy | str | None = None, options: Mapping[str, Any] | None = None) -> None:
        self._asked = self._strategy = DDPSyncStrategy(strategy or DDPSyncStrategy.SINGLE_AUTO_SYNC)
        self._options = dict(options or {})
        known = _DDP_PARAMETERS.keys() - {"module"}
        if unknown := sorted(self._options.keys() - known):
            raise ValueError(f"parallelism_config['ddp'] has no option {unknown[0]!r}. It takes {sorted(known)}.")
        self._leaves_buffers = bool(self._options.keys() & {"broadcast_buffers", _SYNC_BUFFERS})  # to DDP's option
        self._ddp: DistributedDataParallel | None = None
        self._trainable: list[nn.Parameter] = []
        self.lockstep = self._strategy is DDPSyncStrategy.MULTI_AUTO_SYNC

    def shard(self, state: State) -> None:
        """Start every rank from rank 0's weights."""
        check_same_model(state.model)
        copy_from_rank_zero([*state.model.parameters(), *saved_buffers(state.model).values()])

    def attach(self, state: State, auto_microbatching: bool, several_losses: bool = False) -> None:
        """Exchange only after the passes if a rank may run out of memory in any, or if no one pass is the last."""
        self._strategy = DDPSyncStrategy.FORCED_SYNC if auto_microbatching or several_losses else self._asked
        has_collectives = any(isinstance(module, nn.SyncBatchNorm) for module in state.model.modules())
        self.lockstep = has_collectives or self._strategy is DDPSyncStrategy.MULTI_AUTO_SYNC
        if self._strategy is DDPSyncStrategy.FORCED_SYNC:
            self._ddp = None

    def begin_update(self, state: State) -> None:
        """Wrap the model, again whenever the set of trainable parameters has changed."""
        trainable = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
        if list(map(id, trainable)) != list(map(id, self._trainable)):
            self._ddp, self._trainable = None, trainable
        if self._ddp is None and trainable and self._strategy is not DDPSyncStrategy.FORCED_SYNC:
            self._ddp = self._wrap(state)

    def _wrap(self, state: State) -> DistributedDataParallel:
        # Sparse gradients cannot take part in _settle_buckets, and this flag also keeps the buckets as they are.
        is_sparse = any(getattr(module, "sparse", False) is True for module in state.model.modules())
        unused = is_sparse or any(algorithm.find_unused_parameters for algorithm in state.algorithms)
        options = {"init_sync": False, "find_unused_parameters": unused, **self._options}
        if not self._leaves_buffers:
            options[_SYNC_BUFFERS] = False
        ddp = DistributedDataParallel(_ForwardAndLoss(state.model), **options)
        if not (ddp.find_unused_parameters or ddp.static_graph):
            _settle_buckets(ddp, self._trainable)
        return ddp

    def exchange(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Hold the exchange back until the last microbatch."""
        is_due = is_last or self._strategy is DDPSyncStrategy.MULTI_AUTO_SYNC
        return contextlib.nullcontext() if self._ddp is None or is_due else self._ddp.no_sync()

    def forward(self, compute_loss: Callable[[], Any]) -> Any:
        """Run the forward pass and the loss inside DDP."""
        return compute_loss() if self._ddp is None else self._ddp(compute_loss)

    def finish_gradients(self, state: State) -> None:
        """Exchange now, if the backward passes did not."""
        if self._ddp is None:
            _average_gradients(self._trainable)
            return
        allows_unused = self._ddp.find_unused_parameters or self._ddp.static_graph
        if not allows_unused and any(parameter.grad is None for parameter in self._trainable):
            unused = [name for name, p in state.model.named_parameters() if p.requires_grad and p.grad is None]
            raise RuntimeError(
                f"The loss does not depend on {', '.join(unused[:5])}, so DDP cannot finish its exchange. Freeze what "
                "is unused, or pass parallelism_config={'ddp': {'find_unused_parameters': True}}."
            )


def check_same_model(model: nn.Module) -> None:
    """Refuse ranks whose parameters differ in name or shape, which would hang or crash the first collective."""
    own = {name: None if nn.parameter.is_lazy(p) else tuple(p.shape) for name, p in model.named_parameters()}
    first, *others = dist.all_gather_object(own)
    for rank, other in enumerate(others, start=1):
        if differing := sorted(name for name, _ in first.items() ^ other.items()):
            raise ValueError(f"Ranks 0 and {rank} built different models: see {differing[0]}. Build the same on all.")


def _settle_buckets(ddp: DistributedDataParallel, parameters: list[nn.Parameter]) -> None:
    """Spend DDP's first backward pass, after which it regroups its buckets once and for all, on zeros.

    An element's place in its bucket decides in which order the ranks are summed. From three ranks on, the first update
    after a restart would otherwise round differently than it does in an unbroken run.
    """
    zeros = ddp(lambda: [parameter.sum() for parameter in parameters])
    torch.autograd.backward(zeros, [torch.zeros_like(total) for total in zeros])
    for parameter in parameters:
        parameter.grad = None


def _average_gradients(parameters: list[nn.Parameter]) -> None:
    """Exchange once per dtype. A parameter that no rank used keeps no gradient."""
    gradients = [parameter.grad for parameter in parameters]
    kinds = dist.vote([0 if one is None else 2 if one.is_sparse else 1 for one in gradients], "MAX")
    by_dtype: dict[torch.dtype, list[nn.Parameter]] = {}
    for parameter, kind in zip(parameters, kinds, strict=True):
        if kind:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
    for group in by_dtype.values():
        dense = [parameter.grad for parameter in group if parameter.grad is not None]
        flat = torch.cat([gradient.reshape(-1) for gradient in dense]).div_(dist.get_world_size())
        dist.all_reduce(flat)
        for gradient, mean in zip(dense, flat.split([gradient.numel() for gradient in dense]), strict=True):
            gradient.copy_(mean.view(gradient.shape))
    for parameter, kind in zip(parameters, kinds, strict=True):
        if kind == 2 and parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(1)
