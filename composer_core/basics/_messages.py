"""Telling the user something once per job, not once per rank."""

import warnings

from composer_core.basics import dist


def warn(message: str) -> None:
    """Warn, on rank 0 only."""
    if dist.get_global_rank() == 0:
        warnings.warn(message, stacklevel=2)
