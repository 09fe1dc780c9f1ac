"""Training on the CPU."""

from pathlib import Path
from typing import Any

import torch

from composer_core.device import Device
from composer_core.precision import Precision
from composer_device_cpu._allocator import keep_freed_memory

_CPU_INFO = Path("/proc/cpuinfo")
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}


class DeviceCPU(Device):
    """Trains on the CPU. Takes no arguments.

    On glibc, making one tells the whole process's allocator to keep freed memory for the next step. The environment
    variable ``COMPOSER_TUNE_ALLOCATOR=0`` switches that off.
    """

    name = "cpu"
    torch_device = torch.device("cpu")

    def __init__(self) -> None:
        super().__init__()
        keep_freed_memory()

    def batch_to_device(self, batch: Any) -> Any:
        """Return a copy of a batch's containers, with every tensor on the CPU."""
        if type(batch) in (tuple, list) and len(batch) == 2 and type(self) is DeviceCPU:  # the usual pair, at each step
            first, second = batch
            if type(first) is torch.Tensor is type(second) and first.is_cpu and second.is_cpu:
                return type(batch)(batch)
        return super().batch_to_device(batch)

    def fastest_precision(self) -> Precision:
        """Return ``amp_bf16`` where Linux lists instructions for it. Elsewhere it is emulated, and slower."""
        flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
        return Precision.FP32 if _BF16_FLAGS.isdisjoint(flags) else Precision.AMP_BF16
