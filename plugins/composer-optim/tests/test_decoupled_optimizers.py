import copy
import functools

import pytest
import torch
from torch import nn

from composer.optim import DecoupledAdamW, DecoupledSGDW
from composer.testing import MetaDevice, optimizer_suite

test_sgdw_conformance = optimizer_suite(functools.partial(DecoupledSGDW, lr=0.05, momentum=0.9), invalid=[{"lr": -1}])
test_adamw_conformance = optimizer_suite(DecoupledAdamW, invalid=[{"lr": -1}])


def weights(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    conv, wide, vector = (torch.randn(s, dtype=dtype, generator=generator) for s in [(4, 3, 2, 2), (3, 8), (5,)])
    return [nn.Parameter(conv.to(memory_format=torch.channels_last)), nn.Parameter(wide), nn.Parameter(vector)]


def train(optimizer, factors=(1.0, 0.5, 0.25, 0.7), lr=0.1):
    generator, group = torch.Generator().manual_seed(1), optimizer.param_groups[0]
    for factor in factors:
        group["lr"] = lr * factor
        for parameter in group["params"]:
            parameter.grad = torch.randn(parameter.shape, dtype=parameter.dtype, generator=generator)
        optimizer.step()
    return group["params"]


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["fused", "foreach"])
def test_adamw_equals_torchs_with_the_decay_divided_by_the_base_rate(amsgrad, dtype):
    ours = DecoupledAdamW(weights(dtype), 0.1, weight_decay=0.005, amsgrad=amsgrad)
    theirs = torch.optim.AdamW(weights(dtype), 0.1, (0.9, 0.95), weight_decay=0.05, amsgrad=amsgrad, foreach=False)
    torch.testing.assert_close(train(ours), train(theirs))


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.9, "dampening": 0.3}])
def test_sgdw_is_torchs_sgd_after_shrinking_the_weights(settings):
    theirs = torch.optim.SGD(weights(), 0.1, **settings)

    def shrink(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data *= 1 - 0.005 * optimizer.param_groups[0]["lr"] / 0.1

    theirs.register_step_pre_hook(shrink)
    torch.testing.assert_close(train(DecoupledSGDW(weights(), 0.1, weight_decay=0.005, **settings)), train(theirs))


@pytest.mark.parametrize("kind", [DecoupledSGDW, DecoupledAdamW])
@pytest.mark.parametrize("lr", [0.001, 1.0])
def test_the_decay_follows_the_schedule_and_not_the_base_rate(kind, lr):
    weight, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = kind([unused], lr=0.3)
    optimizer.add_param_group({"params": [weight], "lr": lr, "weight_decay": 0.004})
    optimizer.param_groups[1]["lr"] /= 2
    assert optimizer.step(lambda: (0 * weight.sum()).backward() or 7) == 7
    assert weight.tolist() == pytest.approx([0.998] * 2) and unused.tolist() == [1, 1]


def test_moments_saved_in_another_memory_format_keep_their_meaning():
    saved = DecoupledAdamW([nn.Parameter(p.detach().contiguous()) for p in weights()], 0.1)
    moved = [nn.Parameter(torch.empty_like(w).copy_(p.detach())) for w, p in zip(weights(), train(saved), strict=True)]
    loaded = DecoupledAdamW(moved, 0.1)
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    torch.testing.assert_close(train(loaded), train(saved))


@pytest.mark.parametrize("kind", [DecoupledSGDW, DecoupledAdamW])
def test_a_step_reads_nothing_from_the_device(kind):
    weight = nn.Parameter(torch.ones(2, device=MetaDevice.torch_device))
    weight.grad = torch.ones_like(weight)
    assert kind([weight], lr=0.1, weight_decay=1e-4).step(lambda: 7) == 7


def test_a_decay_meant_for_torchs_optimizer_is_pointed_out():
    with pytest.warns(UserWarning, match="multiply .* by lr"):
        DecoupledAdamW(weights(), weight_decay=0.1)
    with pytest.raises(ValueError, match="weight_decay"):
        DecoupledSGDW([{"params": weights(), "weight_decay": -1}], lr=0.1)
