"""The stored features of one set of frozen weights on one data set."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from composer_alg_feature_cache._cut import Cut, possible_cuts
from composer_alg_feature_cache._store import Room, Store, is_token
from composer_alg_length_grouping import measure_lengths, padding_mask
from composer_core import dist
from composer_core.batches import copy_containers, replace_field, tensors_in
from composer_core.reproducibility import seed_context
from composer_core.state import State
from composer_core.weights import eval_mode

_FEATURES = ("features",)  # no batch has this key
_MOST_AT_ONCE = 64


def fields_of(batch: Any) -> dict[Any, Tensor]:
    """Return a batch's tensors by key."""
    is_flat = isinstance(batch, (Mapping, tuple, list))
    fields = dict(batch.items() if isinstance(batch, Mapping) else enumerate(batch)) if is_flat else {}
    if not fields or not all(isinstance(one, Tensor) and one.ndim for one in fields.values()):
        raise ValueError("FeatureCache needs each batch to be a tuple, list or dict of tensors with a row per sample.")
    return fields


class Cache:
    """Finds the cut, and stores each view of the data when it is first wanted.

    The samples go through the lower part in an order and in batches that depend on the data alone. So a run that is
    resumed, or has planned other batches, computes the same bits again.

    Attributes:
        cut: Where the model is cut, or ``None`` if it cannot be.
    """

    def __init__(self, state: State, views: int, room: Room) -> None:
        self._state, self._room, self._size = state, room, state.dataset_size or 0
        self._stores: dict[int, Store] = {}
        self._lengths = measure_lengths(state)
        order = self._order(self._lengths).tolist()
        trials = [[order[0], order[len(order) // 2], order[-1]], order[:1]]
        self._template, shortest = state.load_samples(trials)
        self._padding = _padding_of(self._template, shortest)
        self._input = self._largest_input()
        self._stand_in = torch.empty(0)
        self.cut = self._find_cut([self._template, shortest])
        self._views = views if views > 1 and self._is_augmented(order[:: math.ceil(len(order) / 16)]) else 1

    def _order(self, lengths: Tensor | None) -> Tensor:
        return torch.arange(self._size) if lengths is None else lengths.argsort(stable=True)

    def _largest_input(self) -> Any:
        """Return the key of the images or the like, which are not stored. Token numbers are small, and are."""
        sizes = {key: one[0].numel() for key, one in fields_of(self._template).items() if one.is_floating_point()}
        return None if self._lengths is not None else max(sizes, key=sizes.__getitem__, default=None)

    def _is_augmented(self, indices: list[int]) -> bool:
        first, second = (tensors_in(next(self._state.load_samples([indices], epoch))) for epoch in (0, 1))
        return not all(map(torch.equal, first, second))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        state = self._state
        with torch.no_grad(), seed_context(0), eval_mode(state.model), state.device.precision_context(state.precision):
            yield

    def _find_cut(self, trials: list[Any]) -> Cut | None:
        trials = [self._state.device.batch_to_device(batch) for batch in trials]
        sizes = trials[0]["attention_mask"].shape if self._padding else (3,)
        with self._watching():
            losses = [self._loss(batch) for batch in trials]
            for cut in possible_cuts(self._state.model, trials[0], tuple(sizes)):
                if all(map(functools.partial(self._gives_loss, cut), trials, losses)):
                    return cut
        return None

    def _loss(self, batch: Any) -> list[Tensor]:
        batch, model = copy_containers(batch), self._state.model
        return list(tensors_in(model.loss(model(batch), batch)))

    def _gives_loss(self, cut: Cut, batch: Any, expected: list[Tensor]) -> bool:
        """Whether the loss stays the same with NaN for all that is not stored, and so depends on none of it."""
        features = cut.features(self._state.model, batch).clone()
        if self._padding and features.ndim > 2:
            if features.shape[:2] != batch["attention_mask"].shape:
                return False
            features[batch["attention_mask"] == 0] = 0
        if self._input is not None:
            batch = replace_field(batch, self._input, torch.full_like(batch[self._input], math.nan))
        try:
            with cut.bypassed(features, fill_with_nan=True):
                losses = self._loss(batch)
        except (RuntimeError, ValueError, IndexError):  # the model cannot go on from here, for instance with a NaN
            return False
        return all(torch.allclose(one, other, rtol=1e-3) for one, other in zip(losses, expected, strict=True))

    def gather(self, indices: Sequence[int], epoch: int) -> tuple[Any, Tensor]:
        """Return these samples' batch, whose images are blank, and their features. Both are on the device."""
        if (view := epoch % self._views) not in self._stores:
            self._stores[view] = self._fill(view)
        fields = self._state.device.batch_to_device(self._stores[view].gather(indices))
        features, batch = fields.pop(_FEATURES), self._template
        if self._input is not None:
            fields[self._input] = self._blank(len(indices))
        for key, tensor in fields.items():
            batch = replace_field(batch, key, tensor)
        return batch, _channels_last(features)

    def has_its_inputs(self, served: Mapping[Any, Any], received: Mapping[Any, Any]) -> bool:
        """Whether the fields that the frozen part would have read are still those that were served."""
        keys = ("input_ids", "attention_mask") if self._input is None else (self._input,)
        return all(served.get(key) == received.get(key) for key in keys)

    def as_wide_as(self, batch: Any, features: Tensor) -> Tensor:
        """Return the features without the padding that a microbatch has dropped."""
        mask = padding_mask(batch)
        has_tokens = mask is not None and features.ndim == 3 and self._input is None
        return features[:, : batch["attention_mask"].shape[1]] if has_tokens else features

    def _blank(self, rows: int) -> Tensor:
        if len(self._stand_in) < rows:
            like, place = self._template[self._input], self._state.device.torch_device
            self._stand_in = _channels_last(like.new_full((rows, *like.shape[1:]), math.nan, device=place))
        return self._stand_in[:rows]

    def _fill(self, view: int) -> Store:
        state, ranks = self._state, dist.get_world_size()
        at_once = min(getattr(state.train_dataloader, "batch_size", None) or 1, _MOST_AT_ONCE)
        order = self._order(self._lengths)
        chunks = [chunk.tolist() for chunk in order.split(at_once)]
        own = state.load_samples(chunks[dist.get_global_rank() :: ranks], view)
        store = None
        with self._watching(), contextlib.closing(own):  # type: ignore[type-var]  # it is a generator
            for first in range(0, len(chunks), ranks):
                batch = next(own, None)
                parts = dist.all_gather_object(None if batch is None else self._stored_fields(batch))
                for fields, chunk in zip(parts, chunks[first : first + ranks], strict=False):
                    assert fields is not None
                    self._check_lengths(fields, chunk)
                    has_tokens = self._padding and fields[_FEATURES].ndim > 2
                    padding = self._padding | ({_FEATURES: 0} if has_tokens else {})
                    store = store or Store(order, self._lengths, padding, self._room)
                    store.append(fields)
        assert store is not None
        return store

    def _stored_fields(self, batch: Any) -> dict[Any, Tensor]:
        assert self.cut is not None
        features = self.cut.features(self._state.model, self._state.device.batch_to_device(batch))
        fields = {key: one.cpu() for key, one in fields_of(batch).items() if key != self._input}
        return {_FEATURES: features.cpu(), **fields}

    def _check_lengths(self, fields: Mapping[Any, Tensor], chunk: list[int]) -> None:
        if self._padding and self._lengths is not None:
            mask = fields["attention_mask"]
            if not torch.equal(mask != 0, is_token(self._lengths[chunk], mask.shape[1])):
                raise ValueError(
                    "FeatureCache needs texts that are padded on the right, and as long each time that they are "
                    "loaded. Set the tokenizer's padding_side = 'right'."
                )


def _padding_of(mixed: Any, shortest: Any) -> dict[Any, float]:
    """Return the value that pads each field whose width follows the longest sample of its batch."""
    wide, narrow = padding_mask(mixed), padding_mask(shortest)
    if wide is None or narrow is None or wide.shape[1] == narrow.shape[1]:
        return {}
    return {
        key: tensor[wide == 0].flatten()[0].item()
        for key, tensor in fields_of(mixed).items()
        if tensor.shape[:2] == wide.shape and shortest[key].shape[:2] == narrow.shape
    }


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
