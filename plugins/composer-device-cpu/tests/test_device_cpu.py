import os
import platform
import subprocess
import sys

import pytest
import torch

from composer import Trainer
from composer.models import ComposerClassifier
from composer.testing import device_suite
from composer_core.device import get_device
from composer_device_cpu import DeviceCPU, _allocator

test_conformance = device_suite(DeviceCPU)

# Runs the module by path, to spare each process the import of torch.
COUNT_FAULTS = """
import resource, runpy, sys
runpy.run_path(sys.argv[1])["keep_freed_memory"]()
def step():
    return [b"x" * (40 << 20) for _ in range(2)]
step(), step()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults_in_a_step(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "COMPOSER_"))}
    command = [sys.executable, "-c", COUNT_FAULTS, _allocator.__file__]
    return int(subprocess.run(command, env=inherited | variables, capture_output=True, check=True).stdout)


def test_the_name_cpu_gives_this_device():
    assert isinstance(get_device("cpu"), DeviceCPU)


def test_a_tensor_on_the_cpu_is_not_copied():
    tensor = torch.zeros(2)
    assert DeviceCPU().batch_to_device({"x": tensor})["x"] is tensor


def test_bf16_precision_autocasts_on_the_cpu():
    with DeviceCPU().precision_context("amp_bf16"):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize("switch", [{"COMPOSER_TUNE_ALLOCATOR": "0"}, {"MALLOC_TRIM_THRESHOLD_": "1024"}])
def test_freed_memory_is_reused_without_page_faults_unless_switched_off(switch):
    assert page_faults_in_a_step() * 10 < page_faults_in_a_step(**switch)


@pytest.mark.parametrize(
    ("flags", "expected"), [("fpu avx512f", "fp32"), ("avx512f avx512_bf16", "amp_bf16"), (None, "fp32")]
)
def test_auto_precision_is_bf16_only_with_its_instructions(tmp_path, monkeypatch, flags, expected):
    if flags:
        (tmp_path / "cpuinfo").write_text(f"model name\t: Some CPU\nflags\t\t: {flags}\n")
    monkeypatch.setattr("composer_device_cpu._device._CPU_INFO", tmp_path / "cpuinfo")
    trainer = Trainer(model=ComposerClassifier(torch.nn.Linear(2, 2)), device="cpu", precision="auto")
    assert trainer.state.precision == expected
