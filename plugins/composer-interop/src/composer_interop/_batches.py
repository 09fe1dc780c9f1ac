"""A tokenizer's batch, sequences joined into one row, torchvision's tensors, TensorDicts, graphs and tables."""

from __future__ import annotations

import copy
import itertools
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from composer_core.batches import BatchType, Rows, count_samples, select_rows
from composer_interop._classes import imported

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_LONGEST = ("max_length_q", "max_length_k", "max_seqlen")


def batch_type(kind: type) -> BatchType | None:
    """Return how the values of a class are counted and cut, if it is one that this package knows."""
    if issubclass(kind, imported("torchvision.tv_tensors.TVTensor")):
        return _VisionTensors()
    if issubclass(kind, imported("transformers.tokenization_utils_base.BatchEncoding")):
        return _Encodings()
    if issubclass(kind, imported("tensordict.TensorDictBase")):
        return _TensorDicts()
    if issubclass(kind, imported("torch_geometric.data.Batch")):
        return _Graphs()
    if issubclass(kind, (imported("pandas.DataFrame"), imported("pandas.Series"))):
        return _Tables()
    return _Flattened() if issubclass(kind, (dict, UserDict)) else None


class _VisionTensors(BatchType):
    """An ``Image``, ``Mask`` or the like. Indexing gives a plain tensor, which transforms pass over."""

    def count(self, value: Tensor) -> int | None:
        return value.shape[0] if value.ndim else None

    def select(self, value: Tensor, rows: list[int] | slice) -> Any:
        return _wrapped(value[rows], like=value)

    def map_tensors(self, function: Callable[[Tensor], Any], value: Tensor) -> Any:
        result = function(value)
        return _wrapped(result, like=value) if type(result) is Tensor and result.shape == value.shape else result


def _wrapped(tensor: Tensor, like: Tensor) -> Any:
    return imported("torchvision.tv_tensors.wrap")(tensor, like=like)


class _TensorDicts(BatchType):
    """A ``TensorDict``, which would lose its ``batch_size`` if it were rebuilt from its fields."""

    def count(self, value: Any) -> int | None:
        return value.batch_size[0] if value.batch_size else None

    def select(self, value: Any, rows: list[int] | slice) -> Any:
        return value[rows]

    def map_tensors(self, function: Callable[[Tensor], Any], value: Any) -> Any:
        return value.apply(function, device=None, filter_empty=False)  # or it would move them back to its own device


class _Graphs(BatchType):
    """PyTorch Geometric's ``Batch``, which joins its graphs into one. Each graph is a sample."""

    def count(self, value: Any) -> int:
        return int(value.num_graphs)

    def select(self, value: Any, rows: list[int] | slice) -> Any:
        followed = [key.removesuffix("_batch") for key in value.keys() if key.endswith("_batch")]  # noqa: SIM118
        return imported("torch_geometric.data.Batch").from_data_list(value.index_select(rows), follow_batch=followed)

    def map_tensors(self, function: Callable[[Tensor], Any], value: Any) -> Any:
        return copy.copy(value).apply(function)


class _Tables(BatchType):
    """A ``DataFrame`` or ``Series`` of pandas."""

    def count(self, value: Any) -> int:
        return len(value)

    def select(self, value: Any, rows: list[int] | slice) -> Any:
        return value.iloc[rows]


class _Flattened(BatchType):
    """Sequences joined into one row, with their cumulative lengths. Each sequence is a sample."""

    def count(self, value: Any) -> int | None:
        bounds = [value[key] for key in _BOUNDS if key in value]
        ids = value.get("input_ids", value.get("inputs_embeds"))
        if not (bounds and all(isinstance(one, Tensor) for one in (*bounds, ids))):
            return None
        return len(bounds[0]) - 1 if bounds[0].ndim == 1 and ids.ndim > 1 and len(ids) == 1 else None

    def select(self, value: Any, rows: list[int] | slice) -> Any:
        bounds, *others = (value[key].tolist() for key in _BOUNDS if key in value)
        if any(other != bounds for other in others):
            raise _cannot_split("its queries and keys have different bounds")
        every = list(itertools.pairwise(bounds))
        spans = every[rows] if isinstance(rows, slice) else [every[row] for row in rows]
        lengths = [end - start for start, end in spans]
        part = copy.copy(value)
        for key, field in value.items():
            if key in _BOUNDS:
                part[key] = field.new_tensor([0, *itertools.accumulate(lengths)])
            elif key in _LONGEST:
                part[key] = field.new_full(field.shape, max(lengths)) if isinstance(field, Tensor) else max(lengths)
            elif key == "seq_idx":
                part[key] = field.new_tensor(range(len(spans))).repeat_interleave(field.new_tensor(lengths))[None]
            elif isinstance(field, Tensor) and field.shape[:2] == (1, bounds[-1]):
                part[key] = torch.cat([field[:, start:end] for start, end in spans], dim=1)
            elif isinstance(field, (list, tuple)) or getattr(field, "shape", None):
                if len(field) != len(every):
                    raise _cannot_split(f"{key!r} has neither an item for each token nor one for each sequence")
                part[key] = select_rows(Rows(field) if isinstance(field, list) else field, _indices(rows))
        return part


def _cannot_split(reason: str) -> ValueError:
    return ValueError(
        f"Cannot split the flattened batch: {reason}. Leave out the microbatch size, or give DataSpec(dataloader, "
        "split_batch=...)."
    )


def _indices(rows: list[int] | slice) -> Tensor | slice:
    return rows if isinstance(rows, slice) else torch.tensor(rows, dtype=torch.long)


class _Encodings(_Flattened):
    """A ``BatchEncoding``, whose ``word_ids`` and offsets come from a list beside its fields."""

    def count(self, value: Any) -> int | None:
        if (sequences := super().count(value)) is not None or not value.encodings:
            return sequences
        try:
            return count_samples(_with_encodings(value))
        except ValueError:  # torch's default collation keeps the encoding of only the first sample
            return None

    def select(self, value: Any, rows: list[int] | slice) -> Any:
        if super().count(value) is not None:
            return super().select(value, rows)
        both = select_rows(_with_encodings(value), _indices(rows))
        return type(value)(both["fields"], encoding=list(both["encodings"]), n_sequences=value.n_sequences)


def _with_encodings(value: Any) -> dict[str, Any]:
    return {"encodings": Rows(value.encodings), "fields": value.data}
