"""NorMuon, cautious weight decay and iterations in bfloat16, each against the plain step."""

import pytest
import torch

from composer.optim import Muon


def steps(count=1, **options):
    """Return a matrix, and how each of its steps changed it."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(12, 4))
    optimizer, start, changes = Muon([{"params": [weight], "use_muon": True}], lr=0.1, **options), weight.clone(), []
    for _ in range(count):
        before, weight.grad = weight.detach().clone(), torch.randn(12, 4) * torch.rand(12, 1)
        optimizer.step()
        changes.append(weight.detach() - before)
    return start.detach(), changes


def test_normuon_divides_each_row_by_its_running_size_and_keeps_the_norm():
    running = torch.zeros(12, 1)
    for plain, evened in zip(steps(3)[1], steps(3, normuon_beta=0.8)[1], strict=True):
        running = 0.8 * running + 0.2 * plain.square().mean(dim=1, keepdim=True)
        expected = plain / running.sqrt()
        torch.testing.assert_close(evened, expected * plain.norm() / expected.norm(), atol=1e-5, rtol=1e-3)


def test_cautious_decay_spares_the_elements_that_the_step_grows():
    (weight, (plain,)), (_, (cautious,)) = steps(), steps(weight_decay=0.5, cautious_decay=True)
    torch.testing.assert_close(cautious, plain - 0.05 * weight * (plain * weight < 0))


def test_iterations_in_bfloat16_differ_by_rounding_alone():
    ((plain,), (rounded,)) = steps(ns_steps=3)[1], steps(ns_steps=3, ns_bf16=True)[1]
    assert 0 < (plain - rounded).norm() < 0.05 * plain.norm()


def test_a_beta_of_one_is_refused():
    with pytest.raises(ValueError, match="normuon_beta"):
        steps(normuon_beta=1.0)
