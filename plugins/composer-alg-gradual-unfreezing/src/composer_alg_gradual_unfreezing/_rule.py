"""How deep and how long a pretrained model is fine-tuned."""

from __future__ import annotations

from composer_alg_gradual_unfreezing._levels import parameter_levels
from composer_core.advice import Advice, Situation

_QUICK = (0.25, 2)
_BY_COST = [(0.0, 1), (0.25, 1), _QUICK, (0.25, 4), (0.5, 4), (1.0, 4), (1.0, 8), (1.0, 16)]  # depth and epochs
_STEP_OVER_FORWARD, _VALIDATION_SHARE = 3.5, 0.15
_FEWEST_SAMPLES = 4000  # in the whole run, so that a small data set gets enough updates


def recommend(situation: Situation) -> list[Advice]:
    """Advise the top quarter of a pretrained model for a short time, or the most that fits in a budget."""
    if not situation.is_pretrained or situation.task == "language":
        return []
    depth, epochs = _QUICK[0], min(max(_QUICK[1], round(_FEWEST_SAMPLES / situation.samples)), 20)
    if situation.budget is not None:
        passes = situation.budget / situation.time_forward()
        depth, epochs = next((plan for plan in reversed(_BY_COST) if _passes(*plan) <= passes), _BY_COST[0])
    levels = len(parameter_levels(situation.model)) - 1
    part = "every layer" if depth == 1 else f"the top {depth:.0%} of the {levels} levels" if depth else "only the head"
    reason = f"Train {part} for {epochs} epoch{'s' * (epochs > 1)}"
    reason += ", unfreezing from the top, at rates that fall with depth." if depth else "."
    return [Advice(reason, {"algorithms.GradualUnfreezing": {"depth": depth}, "trainer.max_duration": f"{epochs}ep"})]


def _passes(depth: float, epochs: int) -> float:
    """Return a plan's cost in forward passes over the data, if its frozen part runs once."""
    return 1 + epochs * (depth * _STEP_OVER_FORWARD + _VALIDATION_SHARE)
