"""Cheap fingerprints: of the training data, without loading any, and of where a fit has left the run."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils import data

from composer_core.basics.batches import map_tensors
from composer_core.basics.reproducibility import get_rng_state
from composer_core.engine.state import State

_LOOKS = 2048  # how many values or files are looked at, evenly spread
_FEW = 8  # a list this short is a record, such as a TensorDataset's tensors, and not a list of samples
_DEPTH = 5
# The customary attributes, with or without an underscore. Others may be caches or counters, which would cry wolf.
_SAMPLES = ("tensors", "data", "inputs", "images", "tokens", "fields", "samples", "items", "pairs", "slices", "indices")
_CONTENTS = {*_SAMPLES, "targets", "labels", "files", "paths", "urls", "features", "texts", "x", "X", "y", "Y"}
_WRAPPED = ("dataset", "_whole")


def data_fingerprint(loader: Any) -> dict[str, Any]:
    """Return the number of samples, if it is known, and a digest of their names, sizes or values."""
    dataset = loader if isinstance(loader, data.Dataset) else getattr(loader, "dataset", loader)
    digest = hashlib.sha256()
    for piece in _pieces(dataset, _DEPTH):
        digest.update(f"{piece}\n".encode(errors="replace"))
    is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, data.IterableDataset)
    length = len(dataset) if is_indexed and hasattr(dataset, "__len__") else getattr(dataset, "num_samples", None)
    return {"length": length if isinstance(length, int) else None, "digest": digest.hexdigest()[:16]}


def _pieces(dataset: Any, depth: int) -> Iterator[Any]:
    if hasattr(type(dataset), "data_fingerprint"):
        yield dataset.data_fingerprint()
        return
    attributes = getattr(dataset, "__dict__", {})
    contents = [attributes[name] for name in sorted(attributes) if name.removeprefix("_") in _CONTENTS]
    for values in (dataset, *contents):
        yield from _values(values, _LOOKS, _DEPTH)
    wrapped = [attributes[name] for name in _WRAPPED if name in attributes]
    for inner in (dataset.datasets if isinstance(dataset, data.ConcatDataset) else wrapped) if depth else ():
        yield from _pieces(inner, depth - 1)


def _values(values: Any, looks: int, depth: int) -> Iterator[Any]:
    if isinstance(values, (Tensor, np.ndarray)):
        yield _numbers(values, looks)
    elif type(values) is dict and depth and len(values) <= _FEW and all(isinstance(key, str) for key in values):
        yield from _values([values[key] for key in sorted(values)], looks, depth - 1)
    elif isinstance(values, (list, tuple)) and depth:
        yield len(values)
        for index in _spread(len(values), max(looks, _FEW)):
            yield from _values(values[index], looks if len(values) <= _FEW else 2, depth - 1)
    elif isinstance(values, (str, PurePath)):  # a file's last two names stay the same when the data is moved
        is_file = os.path.isfile(values)
        yield (PurePath(values).parts[-2:], os.path.getsize(values)) if is_file else str(values)[-100:]
    elif isinstance(values, (int, float)):
        yield values


def _numbers(values: Any, looks: int) -> Any:
    """Return an array's shape and some of its values, without copying it."""
    if isinstance(values, np.ndarray):
        places = np.array(_spread(values.size, looks), dtype=np.int64)
        return values.shape, None if values.dtype.hasobject else values.flat[places].tolist()
    if not _is_plain(values):
        return None
    shape = tuple(values.shape)
    while values.ndim > 1 and not values.is_contiguous():
        values = values.select(-1, 0)
    return shape, values.view(-1)[:: values.numel() // looks | 1].tolist()


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _spread(length: int, count: int) -> Sequence[int]:
    return range(length) if length <= count else [index * (length - 1) // (count - 1) for index in range(count)]


def state_checksum(state: State) -> int:
    """Return a checksum of this rank's weights and generators, which the script's code after a fit goes on from."""
    generators = state._progress.waiting.get("rng") or get_rng_state()
    start = hash((*generators["python"][1], generators["numpy"][1])) & 0xFFFFFFFF
    arrays = [generators["numpy"][0], generators["torch"], generators.get("cuda")]
    return _checksum([dict(state.model.state_dict()), state.weight_sets, arrays], start)


def model_fingerprint(state: State) -> object:
    """Return what changes when the optimizers are replaced or the weights are written to, even with the same values."""
    writes = [one._version for one in state.model.parameters() if not (is_lazy(one) or one.is_inference())]
    groups = [(id(one), len(group["params"])) for one in state.optimizers for group in one.param_groups]
    return writes, groups, _checksum(dict(state.model.state_dict()))  # a write through .data is not counted


def _checksum(tensors: Any, checksum: int = 0) -> int:
    def add(tensor: Tensor) -> Tensor:
        nonlocal checksum
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        if type(local) is Tensor and _is_plain(local) and local.numel():
            # A copy, because torch can never resize a storage that NumPy has seen, as quantization's observers must.
            raw = local.detach().to("cpu", copy=True).flatten().contiguous().view(torch.uint8)
            checksum = zlib.crc32(raw.numpy().data, checksum)
        return tensor

    map_tensors(add, tensors)
    return checksum
