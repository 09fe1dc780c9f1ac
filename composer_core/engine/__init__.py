"""The engine layer: the State of a run, its events and stages, and the classes that take part in them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from composer_core.engine._engine import AlgorithmPass, Engine, Trace

__all__ = ["AlgorithmPass", "Engine", "Trace"]


def __getattr__(name: str) -> Any:
    # Late, so that `Event` and `hookimpl`, which live in this layer, can be had without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("composer_core.engine._engine"), name)
