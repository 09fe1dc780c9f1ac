"""The trainer layer: building a run, the loop and evaluation. Start reading at ``_loop.py``."""

from composer_core.step._updater import NonFiniteError
from composer_core.trainer._divergence import divergence
from composer_core.trainer.trainer import Trainer

__all__ = ["NonFiniteError", "Trainer", "divergence"]
