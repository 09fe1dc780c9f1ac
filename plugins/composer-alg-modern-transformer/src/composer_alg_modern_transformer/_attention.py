"""Changing queries, keys and values where they leave their projections, so that the model's kernels and cache stay."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LONGEST_WAVE = 1024.0


class Pass:
    """What the layers of one stack share during a forward pass: the tokens' positions and the first layer's values."""

    def __init__(self) -> None:
        self.shared: dict[str, Tensor] = {}

    def note_positions(self, table: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.shared = {"positions": inputs[0]}

    def end(self, *_: Any) -> None:
        self.shared = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.shared:
            raise RuntimeError(
                f"ModernTransformer needs the {name} of the same forward pass, so a block cannot run by itself. Switch "
                "activation checkpointing off, or pass rotary=False and value_residual=False."
            )
        return self.shared[name]

    def turns(self, width: int) -> Tensor:
        """Return the cosines and the signed sines of each position's angles, as ``(2, ..., tokens, 1, width)``."""
        if "turns" not in self.shared:
            positions = self["positions"]
            speeds = _LONGEST_WAVE ** -torch.linspace(0, 1, width // 2, device=positions.device)
            angles = positions[..., None, None] * torch.cat([-speeds, speeds])
            self.shared["turns"] = torch.stack([angles.cos(), angles.sin()])
        return self.shared["turns"]


class Projections:
    """The forward hooks for one attention layer."""

    def __init__(self, stack: Pass, head_width: int, is_first: bool, **changes: bool) -> None:
        self.stack, self.head_width, self.is_first, self.changes = stack, head_width, is_first, changes

    def all_three(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        both, values = outputs.split(2 * outputs.shape[-1] // 3, dim=-1)
        return torch.cat([self.queries_or_keys(layer, inputs, both), self.values(layer, inputs, values)], dim=-1)

    def queries_or_keys(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        heads = outputs.unflatten(-1, (-1, self.head_width))
        if self.changes["qk_norm"]:
            heads = F.layer_norm(heads, (self.head_width,)).to(outputs.dtype)
        if self.changes["rotary"]:
            cosines, sines = self.stack.turns(self.head_width).to(heads.dtype)
            heads = torch.addcmul(heads * cosines, heads.roll(self.head_width // 2, dims=-1), sines)
        return heads.flatten(-2)

    def values(self, layer: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        if not self.changes["value_residual"]:
            return outputs
        if self.is_first:
            self.stack.shared["first values"] = outputs
            return outputs
        return outputs.lerp(self.stack["first values"], 0.5)
