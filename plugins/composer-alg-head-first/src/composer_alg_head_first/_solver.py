"""A linear layer that minimises a loss, with the weight penalty that does best on held-out samples."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]
_PENALTIES = [10 ** (-power / 2) for power in range(2, 15)]  # each fit starts from the more penalised one before it
_STEPS = 25


def fit_linear(layer: nn.Linear, features: Tensor, labels: Tensor, loss: Loss, penalty: float | None = None) -> float:
    """Set ``layer`` to minimise ``loss(layer(features), labels)`` plus a penalty, by L-BFGS. Return that penalty.

    It is ``penalty / 2`` times the squared weights, for features that are centred and scaled to a mean length of one.
    By default it is chosen on a random fifth of the samples.
    """
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    mean = features.mean(dim=0) if layer.bias is not None else torch.zeros_like(features[0])
    scale = (features - mean).square().sum(dim=1).mean().sqrt().clamp_min(1e-12)
    features = (features - mean) / scale
    solution = features.new_zeros(layer.out_features, layer.in_features + 1)
    has_bias = layer.bias is not None
    if penalty is None:
        penalty, solution = _choose_penalty(solution, features, labels, loss, has_bias)
    solution = _minimise(solution, features, labels, loss, penalty, has_bias, steps=2 * _STEPS)
    with torch.no_grad():
        layer.weight.copy_(weight := solution[:, 1:] / scale)
        if layer.bias is not None:
            layer.bias.copy_(solution[:, 0] - weight @ mean)
    return penalty


def _choose_penalty(
    start: Tensor, features: Tensor, labels: Tensor, loss: Loss, has_bias: bool
) -> tuple[float, Tensor]:
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)).to(features.device)
    held, kept = order.tensor_split([len(order) // 5])
    least, best, kept_features = torch.inf, (_PENALTIES[0], start), features[kept]
    for penalty in _PENALTIES if len(held) else ():
        start = _minimise(start, kept_features, labels[kept], loss, penalty, has_bias, _STEPS)
        if not (score := float(loss(_outputs(start, features[held], has_bias), labels[held]))) < least:
            break
        least, best = score, (penalty, start)
    return best


def _outputs(solution: Tensor, features: Tensor, has_bias: bool) -> Tensor:
    return nn.functional.linear(features, solution[:, 1:], solution[:, 0] if has_bias else None)


def _minimise(
    start: Tensor, features: Tensor, labels: Tensor, loss: Loss, penalty: float, has_bias: bool, steps: int
) -> Tensor:
    solution = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([solution], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solution.grad = None
        total = loss(_outputs(solution, features, has_bias), labels) + penalty / 2 * solution[:, 1:].square().sum()
        total.backward(inputs=[solution])
        return total.detach()

    optimizer.step(objective)
    return solution.detach()
