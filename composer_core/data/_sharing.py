"""Finding ranks that would read the same data. Every rank makes each of these checks."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data

from composer_core.basics import dist
from composer_core.basics._messages import warn
from composer_core.basics.batches import tensors_in
from composer_core.basics.reproducibility import seed_context
from composer_core.data._feed import Share, length_of
from composer_core.data._samplers import is_sharded, nested
from composer_core.data._unadapted import is_from

_IF_MEANT = "If the ranks read what they should, pass DataSpec(dataloader, sharded=True)."
_SUBSETS = (data.Subset, data.SubsetRandomSampler)
_ROWS = (list, tuple, range, np.ndarray, torch.Tensor)


def digest(value: Any) -> str | None:
    """Return a short sign of the numbers and text in a batch or a sample, or ``None`` if it has none on the host."""
    parts = _contents(value)
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest() if parts else None


def _contents(value: Any) -> list[Any]:
    if isinstance(value, (str, bytes, int, float, np.number)):
        return [value]
    if isinstance(value, (list, tuple, Mapping)):
        items = value.values() if isinstance(value, Mapping) else value
        return [part for item in items for part in _contents(item)]
    if hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return _contents(array.tolist()) if array.dtype.hasobject else [hashlib.blake2b(array.tobytes()).digest()]
    dense = (one for one in tensors_in(value) if one.is_cpu and one.layout is torch.strided and not one.is_nested)
    flat = (one.detach().flatten().clone(memory_format=torch.contiguous_format) for one in dense)
    return [hashlib.blake2b(one.view(torch.uint8).numpy().data).digest() for one in flat]


def _is_on_two_ranks(sign: Any, share: Share) -> bool:
    signs = [one for one in dict(dist.all_gather_object((share.rank, sign))).values() if one is not None]
    return len(set(signs)) < len(signs)


def object_to(message: str, refuse: bool) -> None:
    """Raise, or only warn where the same samples on each rank leave a mean as it is."""
    if refuse:
        raise ValueError(f"{message} {_IF_MEANT}")
    warn(f"{message} {_IF_MEANT}")


def check_ranks_differ(batch: Any, share: Share, refuse: bool) -> None:
    """Object to a stream that begins with the same batch on two ranks."""
    if _is_on_two_ranks(digest(batch), share):
        object_to(
            "Several ranks read the same batch from the dataloader, so each sample would count more than once. A "
            "stream is not sharded for you: split it by rank, with split_dataset_by_node, a node splitter or a "
            "DistributedSampler.",
            refuse,
        )


def reads_a_shared_dataset_whole(loader: Any, share: Share) -> bool:
    """Whether a loader samples all of a map-style dataset that another rank has too."""
    dataset, sign = getattr(loader, "dataset", None), None
    if hasattr(loader, "sampler") and not isinstance(dataset, data.IterableDataset) and not is_sharded(loader):
        samples, size, batches = length_of(loader.sampler), getattr(loader, "batch_size", None), length_of(loader)
        size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        takes_a_part = samples and size and batches is not None and batches < samples // size
        if (length := length_of(dataset)) and not takes_a_part:
            subset = digest(list(getattr(loader.sampler, "indices", ())[:64]))  # it may be this rank's own
            sign = (length, _first_sample(dataset), subset)
    return _is_on_two_ranks(sign, share)


def check_same_dataset(loader: data.DataLoader[Any], share: Share) -> None:
    """Object to ranks that each hold data of their own, of which sharding would leave each only a part."""
    dataset, sure, likely = loader.dataset, None, None
    if not is_sharded(loader):
        subsets = [one.indices for one in (dataset, loader.sampler) if isinstance(one, _SUBSETS)]
        marks = [list(one[:64]) for one in subsets]
        if is_from("datasets.arrow_dataset", dataset):  # read without its transform, which may be random
            marks.append(cast(Any, dataset).with_format("arrow")[:4].to_pylist())
        sure, likely = (length_of(dataset), digest(marks)), _first_rows(dataset, length_of(dataset))
    signs = dict(dist.all_gather_object((share.rank, (sure, likely)))).values()
    problem = (
        "The ranks hold different datasets, and the loader is sharded as if they held the same, so each would read "
        "only a part of its own. Build the same dataset on every rank, with a seed for any random split. If each rank "
        "has its own share of the data, pass DataSpec(dataloader, sharded=True). If they differ only in their files' "
        "paths, give the loader dist.get_sampler(dataset)."
    )
    if len({one for one, _ in signs}) > 1:
        raise ValueError(problem)
    if len(set(signs)) > 1:  # they may be the same files at other paths, or random numbers
        warn(problem)


def _first_rows(dataset: Any, length: int | None) -> str | None:
    """Return a sign of what a dataset holds for its first samples. Loading one might move a generator of its own."""
    held = [dataset] if type(dataset) in _ROWS else []
    held += dataset.tensors if isinstance(dataset, data.TensorDataset) else getattr(dataset, "__dict__", {}).values()
    dense = (one for one in held if isinstance(one, _ROWS) and getattr(one, "layout", torch.strided) is torch.strided)
    return digest([list(one[:2]) for one in dense if length and length_of(one) == length])


def _first_sample(dataset: Any) -> str | None:
    with seed_context(0):
        try:
            return digest(dataset[0])
        except (KeyError, TypeError, IndexError):  # its keys are not numbers
            return None


def check_distributed_sampler(sampler: Any, share: Share, training: bool) -> None:
    """Warn of a sampler that is made for another number of ranks, or whose padding would be scored."""
    for one in nested(sampler):
        if isinstance(replicas := getattr(one, "num_replicas", None), int) and replicas != share.size:
            warn(
                f"The {type(one).__name__} divides the data among {replicas} ranks, and {share.size} read it, so "
                "samples are repeated or left out. Build it with dist.get_sampler, or leave it out."
            )
        samples, padded = length_of(getattr(one, "dataset", None)), getattr(one, "total_size", None)
        if not training and samples and isinstance(padded, int) and padded > samples:
            warn(
                f"The {type(one).__name__} pads {samples} samples to {padded}, so some are scored twice. Evaluate "
                "with a plain DataLoader, which is sharded without padding."
            )
