"""Where the changes pay."""

from __future__ import annotations

from composer_alg_modern_transformer._method import stacks
from composer_core.advice import Advice, Situation


def recommend(situation: Situation) -> list[Advice]:
    """Advise the method for a new GPT-2. The Llama family has the change that matters most, rotary positions."""
    found = [stack for stack, attentions in stacks(situation.model) if attentions[0].head_dim % 2 == 0]
    marks = ("gradient_checkpointing", "activation_checkpointing")
    recomputes = any(getattr(layer, mark, False) is True for layer in situation.model.modules() for mark in marks)
    if situation.is_pretrained or recomputes or not any(hasattr(stack, "wpe") for stack in found):
        return []
    reason = (
        "Give GPT-2 rotary positions, squared ReLU and value residuals. Its weights then load only through Composer, "
        "and not in plain transformers."
    )
    return [Advice(reason, {"algorithms.ModernTransformer": {"qk_norm": False}}, length=0.63)]
