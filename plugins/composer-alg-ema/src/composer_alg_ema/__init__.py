"""An exponential moving average of the weights."""

from composer_alg_ema._average import compute_ema, drop_stale, update_average
from composer_alg_ema._method import EMA

__all__ = ["EMA", "compute_ema", "drop_stale", "update_average"]
