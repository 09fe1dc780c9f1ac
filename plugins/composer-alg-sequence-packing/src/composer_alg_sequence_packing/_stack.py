"""Running the blocks of a transformers model on one packed row.

The embeddings, the positions and the mask are still the model's own, made for the padded batch. The first block packs
its input and the last pads its output again, so the head and the loss see what they always did. The ``Pack`` travels
down to the attention function as a keyword argument, which activation checkpointing keeps for the backward pass.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer

from composer_alg_sequence_packing._pack import Pack
from composer_core.batches import map_tensors
from composer_core.module_surgery import wrapped_forward

_KERNELS = ("sdpa", "eager")
_NEED_EVERY_POSITION = ("use_cache", "output_attentions", "output_hidden_states")


def refusal(why: str) -> ValueError:
    return ValueError(f"SequencePacking cannot keep the samples apart: {why}. Use LengthGrouping in its place.")


def stacks_of(model: nn.Module) -> list[Stack]:
    """Return the transformers in a model, or refuse it."""
    networks = [one for one in model.modules() if isinstance(one, transformers.PreTrainedModel)]
    innermost = [one for one in networks if not any(other in networks for other in list(one.modules())[1:])]
    if not innermost:
        raise refusal(f"{type(model).__name__} holds no model of the transformers library")
    if any(one.config.is_encoder_decoder for one in networks):
        raise refusal("the model has an encoder and a decoder")
    heads = [head for one in networks if (head := one.get_output_embeddings()) is not None]
    return [Stack(one, heads if len(innermost) == 1 else []) for one in innermost]


class Stack:
    """The blocks of one network, and the output layers that follow them.

    Attributes:
        pack: That of the latest forward pass, or ``None`` if it was not packed.
    """

    def __init__(self, network: Any, heads: list[nn.Module]) -> None:
        self.network, self._heads = network, list(dict.fromkeys(heads))
        self.blocks = [one for one in network.modules() if isinstance(one, GradientCheckpointingLayer)]
        self.pack: Pack | None = None
        if not (self.blocks and network.is_backend_compatible()):
            raise refusal(f"{type(network).__name__} has no attention that can be replaced")
        if (kernel := network.config._attn_implementation) not in _KERNELS:
            raise ValueError(f"SequencePacking cannot use {kernel!r}. Build the model with attn_implementation='sdpa'.")
        # The network goes on reading its own configuration, and so makes its usual mask.
        self._config = copy.copy(network.config)
        self._config._attn_implementation = f"packed_{kernel}"

    @contextlib.contextmanager
    def packing(self, scored: Tensor | None) -> Iterator[None]:
        """Pack each forward pass that has an ``attention_mask``, but keep the positions that are ``scored``."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(wrapped_forward(self.network, functools.partial(self._begin, scored)))
            for block in self.blocks:
                undo.enter_context(wrapped_forward(block, functools.partial(_block, block is self.blocks[-1])))
                for layer in block.modules():
                    if vars(layer).get("config") is self.network.config:
                        undo.callback(setattr, layer, "config", layer.config)
                        layer.config = self._config
            for head in self._heads:
                undo.enter_context(wrapped_forward(head, self._head))
            yield

    def _begin(self, scored: Tensor | None, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.pack = self._pack_for(kwargs, scored)
        has_cache = {"use_cache": False} if getattr(self.network.config, "use_cache", False) else {}
        return forward(*args, **(kwargs if self.pack is None else kwargs | has_cache | {"pack": self.pack}))

    @torch.compiler.disable
    def _pack_for(self, arguments: dict[str, Any], scored: Tensor | None) -> Pack | None:
        mask, config = arguments.get("attention_mask"), self.network.config
        has_cache = any(isinstance(one, transformers.Cache) for one in arguments.values())
        wants_all = any(map(arguments.get, _NEED_EVERY_POSITION)) or config.output_hidden_states
        if not isinstance(mask, Tensor) or mask.ndim != 2 or has_cache or wants_all or config.output_attentions:
            return None
        pack = Pack((mask != 0) | (scored if scored is not None and scored.shape == mask.shape else False))
        return pack if pack.has_padding else None

    def _head(self, forward: Callable[..., Any], hidden: Tensor) -> Any:
        if self.pack is None or hidden.shape[:2] != self.pack.shape:
            return forward(hidden)
        return self.pack.padded(forward(self.pack.packed(hidden)))


def _block(is_last: bool, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (pack := kwargs.get("pack")) is None:
        return forward(hidden, *args, **kwargs)

    def by_token(tensor: Tensor) -> Tensor:
        """Positions and their rotations are packed. The mask, which has four axes, is not."""
        has_tokens = tensor.ndim in (2, 3) and tensor.shape[:2] in (pack.shape, (1, pack.shape[1]))
        return pack.packed(tensor) if has_tokens else tensor  # type: ignore[no-any-return]

    hidden = pack.packed(hidden) if hidden.shape[:2] == pack.shape else hidden
    output = forward(hidden, *map_tensors(by_token, args), **map_tensors(by_token, kwargs))
    if not is_last:
        return output
    return (pack.padded(output[0]), *output[1:]) if isinstance(output, tuple) else pack.padded(output)


@torch.compiler.disable
def _attention(
    kernel: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    own = sdpa_attention_forward if kernel == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward
    if (pack := options.pop("pack", None)) is None:
        return own(module, query, key, value, attention_mask, **options)
    return pack.attend(functools.partial(own, module, **options), query, key, value, attention_mask), None


for _kernel in _KERNELS:
    transformers.AttentionInterface.register(f"packed_{_kernel}", functools.partial(_attention, _kernel))
