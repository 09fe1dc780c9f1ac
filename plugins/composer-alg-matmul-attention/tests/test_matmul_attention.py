import torch
from torch import nn

from composer.algorithms import MatmulAttention
from composer.models import ComposerClassifier
from composer.testing import Task, algorithm_suite, assert_same_weights


def transformer():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return ComposerClassifier(nn.Sequential(block, nn.Flatten(), nn.Linear(40, 3)), train_metrics=[])


TASK = Task(transformer, lambda: list(zip(torch.randn(24, 5, 8), torch.randint(3, (24,)), strict=True)))
test_conformance = algorithm_suite(MatmulAttention, task=TASK)


def test_the_weights_are_those_of_the_fused_kernel():
    assert_same_weights(TASK.fit(exact=True, algorithms=[MatmulAttention()]), TASK.fit(exact=True), tolerance=1e-9)


def test_the_fused_kernel_does_not_run_and_is_back_afterwards():
    def fused_calls(*methods):
        with torch.profiler.profile() as profile:
            TASK.fit(algorithms=methods, max_duration="1ba", precision="amp_bf16")
        return sum("flash_attention" in event.name for event in profile.events())

    assert fused_calls(MatmulAttention()) == 0 < fused_calls()
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
