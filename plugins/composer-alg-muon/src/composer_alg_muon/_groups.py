"""Deciding which parameters Muon trains, and which go to AdamW."""

from __future__ import annotations

import fnmatch
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

Named = tuple[str | None, Tensor]
_OUTER_LAYER = re.compile(
    r"(^|[._])(emb|embed|embedding|embeddings|wte|wpe)(_\w+|\.\w+)?(\.weight)?$|(^|\.)(lm_head|head|shared)\.weight$"
)
_POSITION_TABLE = re.compile(r"(bias_table|attention_biases|relative_attention_bias\.weight|rel_pos_[hw])$")
_PATCH_PROJECTION = re.compile(r"(^|[._])patch_embed")
_GPT2_LAYER = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")
_EXPERTS = re.compile(r"expert(?!.*\.weight)|(experts|(moe|mlp)\.(input|output)_linear)\.weight$")
_LONGEST_KERNEL = 7


def is_stacked(name: str | None, parameter: Tensor, group: dict[str, Any]) -> bool:
    """Whether it holds a matrix for each expert of a mixture, and is no ``Conv1d``'s weight."""
    return parameter.ndim == 3 and bool(group.get("stacked", name and _EXPERTS.search(name)))


def is_expert_bias(name: str | None) -> bool:
    """Whether it is the name of the experts' biases, which lie in rows and so look like a matrix."""
    return name is not None and name.endswith("bias") and "expert" in name


def warn_of_shapes(named: Sequence[Named], use_muon: bool, group: dict[str, Any]) -> None:
    """Warn where a parameter's shape does not tell how to train it, and the user's ``group`` does not either."""
    if group.get("use_muon", True) and any(nn.parameter.is_lazy(parameter) for _, parameter in named):
        warnings.warn(
            "A lazy layer has no shape yet, so AdamW will train all of it. Run one batch through the model before you "
            "build Muon.",
            stacklevel=2,
        )
    for name, parameter in named if use_muon and "stacked" not in group else ():
        may_be_stacked = parameter.ndim == 3 and parameter.shape[2] > _LONGEST_KERNEL and "weight" not in (name or "")
        if may_be_stacked and not is_stacked(name, parameter, group):
            warnings.warn(
                f"Muon takes {name or 'a weight'} of shape {tuple(parameter.shape)} for one matrix, as a Conv1d's is. "
                "If it holds a matrix for each expert, put it in a group with stacked=True, and else stacked=False.",
                stacklevel=2,
            )
            return


def is_matrix(parameter: Tensor) -> bool:
    """Whether it has several rows and several columns once it is flattened to two dimensions."""
    return parameter.ndim > 1 and 1 < parameter.shape[0] < parameter.numel()


def read_group(group: dict[str, Any]) -> list[Named]:
    """Return a group's parameters, with their names where it has them."""
    members = group["params"]
    if isinstance(members, set):
        raise TypeError("A set has no fixed order. Give the parameters as a list.")
    named = [
        member if isinstance(member, tuple) else (None, member)
        for member in ([members] if isinstance(members, Tensor) else members)
    ]
    for _, parameter in named:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"Muon takes model.named_parameters(), and was given a {type(parameter).__name__}.")
    return named


def outer_layers(groups: Sequence[Sequence[Named]], patterns: Sequence[str] | None) -> set[Tensor]:
    """Return the embeddings and the head: those that match ``patterns``, or else those that look like it."""
    named = {name: parameter for group in groups for name, parameter in group if name is not None}
    if patterns is None:
        tables = {p for name, p in named.items() if _OUTER_LAYER.search(name) and not _PATCH_PROJECTION.search(name)}
        tables |= {p for name, p in named.items() if _POSITION_TABLE.search(name)}
        return tables | set(_head(groups))
    found: set[Tensor] = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(named, pattern)):
            known = f"The names look like {next(reversed(named))!r}." if named else "Pass model.named_parameters()."
            raise ValueError(f"No parameter matches {pattern!r} in head_names. {known}")
        found.update(named[name] for name in matches)
    return found


def _head(groups: Sequence[Sequence[Named]]) -> Iterator[Tensor]:
    """Yield the last weight and its bias, unless another layer follows, as a norm does where the head is tied."""
    for group in reversed(groups):
        if positions := [index for index, (_, parameter) in enumerate(group) if parameter.ndim > 1]:
            (name, weight), *later = group[positions[-1] :]
            if len(later) <= 1 and all(_layer(other) == _layer(name) for other, _ in later):
                yield from (weight, *(bias for _, bias in later))
            return


def _layer(name: str | None) -> str:
    return (name or "").rpartition(".")[0]


def transposed_weights(named: Iterable[Named]) -> set[Tensor]:
    """Return the weights stored as (in, out), as in transformers' GPT-2. nanoGPT has the same names, but (out, in)."""
    weights = {name: parameter for name, parameter in named if name and _GPT2_LAYER.search(name)}
    is_transposed = any(name.endswith("c_attn.weight") and p.shape[1] > p.shape[0] for name, p in weights.items())
    return set(weights.values()) if is_transposed else set()
