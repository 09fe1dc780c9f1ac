import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN

from composer.algorithms import FusedGELU
from composer.functional import apply_fused_gelu
from composer.models import ComposerClassifier
from composer.testing import Task, algorithm_suite
from composer.utils.module_surgery import NoEffectWarning


def model():
    return ComposerClassifier(nn.Sequential(nn.Linear(4, 8), ACT2FN["gelu_new"], nn.Linear(8, 3)), train_metrics=[])


TASK = Task(model, lambda: list(zip(torch.randn(24, 4), torch.randint(3, (24,)), strict=True)))
test_conformance = algorithm_suite(FusedGELU, task=TASK)


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_python", "gelu_accurate"])
def test_a_formula_becomes_one_kernel_with_the_same_values(name):
    network, inputs = nn.Sequential(ACT2FN[name]), 3 * torch.randn(100, dtype=torch.float64)
    before = network(inputs)
    apply_fused_gelu(network)
    assert type(network[0]) is nn.GELU
    torch.testing.assert_close(network(inputs), before)


@pytest.mark.parametrize("name", ["quick_gelu", "gelu_10", "gelu", "gelu_pytorch_tanh", "silu"])
def test_another_function_or_a_single_kernel_stays(name):
    network = nn.Sequential(layer := ACT2FN[name])
    with pytest.warns(NoEffectWarning):
        apply_fused_gelu(network)
    assert network[0] is layer
