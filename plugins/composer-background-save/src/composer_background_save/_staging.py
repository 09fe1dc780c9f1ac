"""Host memory for a checkpoint's tensors, which is kept from one save to the next."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from composer_core.batches import map_tensors, tensors_in

_ALIGNMENT = 64


class Staging:
    """One block of memory. Touching new pages costs several times what copying into old ones does."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")

    def reserve(self, size: int) -> None:
        """Take this many bytes, and touch them."""
        self._memory = _allocate(size)
        torch.frombuffer(self._memory, dtype=torch.uint8)[:: mmap.PAGESIZE] = 0

    def copy(self, contents: dict[str, Any]) -> dict[str, Any]:
        """Return ``contents`` with its tensors in this memory. Tied weights and views still share their storage."""
        storages = _storages(contents)
        if (needed := sum(map(_room_for, storages.values()))) > len(self._memory):
            self._memory = _allocate(needed)
        copies, start = {}, 0
        for key, storage in storages.items():
            room = torch.frombuffer(self._memory, dtype=torch.uint8, count=storage.nbytes(), offset=start)
            room.copy_(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
            copies[key], start = room.untyped_storage(), start + _room_for(storage)

        def copied(tensor: Tensor) -> Tensor:
            if not _is_plain(tensor):
                return tensor if torch.nn.parameter.is_lazy(tensor) else tensor.clone()
            empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return empty.set_(copies[_key(tensor)], tensor.storage_offset(), tensor.shape, tensor.stride())

        return map_tensors(copied, contents)  # type: ignore[no-any-return]


def room_for(contents: Any) -> int:
    """Return the bytes that a copy of ``contents`` takes."""
    return sum(map(_room_for, _storages(contents).values()))


def _storages(contents: Any) -> dict[tuple[torch.device, int, int], UntypedStorage]:
    return {_key(tensor): tensor.untyped_storage() for tensor in tensors_in(contents) if _is_plain(tensor)}


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is no more than a view of some bytes."""
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.numel() > 0 and not (tensor.is_meta or tensor.is_quantized or tensor.is_conj())


def _key(tensor: Tensor) -> tuple[torch.device, int, int]:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _room_for(storage: UntypedStorage) -> int:
    return -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT


def _allocate(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Linux's huge pages are far fewer to touch
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
