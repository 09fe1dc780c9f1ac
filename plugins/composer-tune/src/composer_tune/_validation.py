"""Hold a validation split out of the training data, so that a search never sees the test split."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset

from composer_core import discovery
from composer_core.data_spec import ensure_data_spec
from composer_core.import_helpers import import_object
from composer_core.loader import BatchLoader, LoaderSubset
from composer_recipes import Recipe

_KEPT_SETTINGS = ("batch_size", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
_KEPT_WITH_WORKERS = ("multiprocessing_context", "prefetch_factor", "persistent_workers")


def with_validation(recipe: Recipe, holdout: float) -> Recipe:
    """Return a resolved recipe that trains without a share of its training data, and evaluates on that share."""
    ((name, table),) = recipe.tables["data"].items()
    # Both parts are built from the training call's arguments, since any other may choose other data.
    shared = {key: value for key, value in table.items() if key not in ("train", "test", "eval_split")}
    arguments = shared | table.get("train", {})
    if _has_unused_holdout(data_builder(name), arguments):
        arguments.pop("split", None)
    else:
        name, arguments = f"{__name__}:carve", {"builder": name, "arguments": arguments}
    return recipe.override({"data": {name: arguments | {"holdout": holdout, "eval_split": "val"}}})


def carve(split: str, builder: str, arguments: dict[str, Any], holdout: float) -> Any:
    """A data builder whose splits are two fixed parts of another's training split."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a builder that draws its samples must draw the same for both parts
        spec = copy.copy(ensure_data_spec(data_builder(builder)(**{"split": "train", **arguments})))
        spec.dataloader = _part_of(spec.dataloader, holdout, split == "train", builder)
    kept = 1 - holdout if split == "train" else holdout
    spec.num_samples, spec.num_tokens = None, spec.num_tokens and round(spec.num_tokens * kept)
    return spec


def _has_unused_holdout(builder: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """What a recipe already holds out may be what it is scored on, which the confirmation needs unseen."""
    parameter = inspect.signature(builder).parameters.get("holdout")
    if parameter is None or arguments.get("split", "train") != "train":
        return False
    return not arguments.get("holdout", parameter.default)


def _part_of(loader: Any, holdout: float, training: bool, builder: str) -> Any:
    if hasattr(loader, "hold_out"):
        return loader.hold_out(holdout)[0 if training else 1]
    if isinstance(loader, BatchLoader):
        return LoaderSubset(loader, _indices(loader.num_samples, holdout, training), training=training)
    if _is_plain_dataloader(loader):
        return _part_of_dataloader(loader, holdout, training)
    raise ValueError(
        f"no validation split can be held out of the {type(loader).__name__} from {builder}. Return a BatchLoader, "
        "or a DataLoader over a map-style dataset with no sampler of its own, or give the builder an argument "
        '`holdout`, which the recipe leaves at 0, and a split "val".'
    )


def data_builder(name: str) -> Callable[..., Any]:
    return import_object(name) if ":" in name else discovery.find("datasets", name)


def _indices(total: int, holdout: float, training: bool) -> Tensor:
    held = max(round(holdout * total), 1)
    if held >= total:
        raise ValueError(f"a holdout of {holdout} leaves none of the {total} samples to train on.")
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0))
    return (order[held:] if training else order[:held]).sort().values


def _is_plain_dataloader(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
        return False
    return type(loader.sampler) in (RandomSampler, SequentialSampler, torch.utils.data.DistributedSampler)


def _part_of_dataloader(loader: Any, holdout: float, training: bool) -> DataLoader[Any]:
    if hasattr(loader.dataset, "hold_out"):
        part = loader.dataset.hold_out(holdout)[0 if training else 1]
    else:
        part = Subset(loader.dataset, _indices(len(loader.dataset), holdout, training).tolist())
    shuffles = getattr(loader.sampler, "shuffle", isinstance(loader.sampler, RandomSampler))
    names = _KEPT_SETTINGS + (_KEPT_WITH_WORKERS if loader.num_workers else ())
    settings = {name: getattr(loader, name) for name in names}
    return DataLoader(part, shuffle=training and shuffles, drop_last=training and loader.drop_last, **settings)
