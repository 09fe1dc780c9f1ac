"""Dropping the columns of a microbatch that hold nothing but padding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from composer_core.batches import replace_field

_BY_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")
_OTHERS = ("ForSequenceClassification", "ForConditionalGeneration")
_LABELS = ("labels", "shift_labels")


def ignores_padding(model: Any) -> bool:
    """Whether its loss is known not to depend on the padding at the end. That of FNet or of answer spans does."""
    kind = type(model)
    has_plain_attention = kind.__module__.startswith("transformers.") and getattr(model, "_supports_sdpa", False)
    return bool(has_plain_attention and kind.__name__.endswith(_BY_TOKEN + _OTHERS))


def without_padding(batch: Mapping[str, Any], model: Any, ignore_index: int) -> Any:
    """Return the batch up to the last position that is attended to or scored."""
    mask = batch.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_meta:
        return batch
    as_long = {key for key, one in batch.items() if isinstance(one, Tensor) and one.shape[:2] == mask.shape}
    if not model.config.is_encoder_decoder and not type(model).__name__.endswith("ForSequenceClassification"):
        scored = [batch[key] != ignore_index for key in _LABELS if key in as_long]
        return _cropped(batch, as_long, torch.cat([mask != 0, *scored]))
    of_decoder = {key for key in batch if key.startswith("decoder_")}
    batch = _cropped(batch, as_long - of_decoder - {*_LABELS}, mask != 0)
    is_generated = type(model).__name__.endswith("ForConditionalGeneration") and "labels" in batch and not of_decoder
    return _cropped(batch, ["labels"], batch["labels"] != ignore_index) if is_generated else batch


def _cropped(batch: Any, keys: Iterable[str], needed: Tensor) -> Any:
    width = max(int((needed.any(dim=0) * torch.arange(needed.shape[1], device=needed.device)).max()) + 1, 2)
    for key in keys if width < needed.shape[1] else ():
        cropped = batch[key][:, :width]
        batch = replace_field(batch, key, cropped.contiguous() if key in _LABELS else cropped)  # losses view() them
    return batch
