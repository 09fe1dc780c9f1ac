"""The numerical precision of the forward pass."""

from composer_core.basics.string_enum import StringEnum


class Precision(StringEnum):
    """Full precision, or autocast to float16 (with loss scaling) or bfloat16."""

    FP32 = "fp32"
    AMP_FP16 = "amp_fp16"
    AMP_BF16 = "amp_bf16"
