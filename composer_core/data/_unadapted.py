"""Loaders that composer-interop knows, where it is not installed."""

from __future__ import annotations

from typing import Any

from composer_core.basics._catalogue import install_advice
from composer_core.basics._messages import warn
from composer_core.data.loader import LoaderAdapter

_PARTIAL_STATES = ("datasets.iterable_dataset", "accelerate.data_loader")  # no shuffle buffer, or no state at all


def default_adapter(loader: Any) -> LoaderAdapter:
    """Return the adapter of a loader that no package has claimed."""
    if any(is_from(_PARTIAL_STATES, one) for one in (loader, getattr(loader, "dataset", None))):
        return LoaderAdapter(loader, replay=True)
    return _Doubted(loader) if is_from("torchdata.", loader) else LoaderAdapter(loader)


def is_from(modules: str | tuple[str, ...], value: Any) -> bool:
    """Whether the class of ``value``, or a base of it, is from a module whose name begins so."""
    return any(kind.__module__.startswith(modules) for kind in type(value).__mro__)


class _Doubted(LoaderAdapter):
    def seek(self, state: Any, epoch: int, batch: int) -> bool:
        warn(
            f"torchdata's {type(self.loader).__name__} may repeat or skip samples when it resumes at the end of an "
            f"epoch, or with a random sampler that has no state. {install_advice('composer-interop')}"
        )
        return super().seek(state, epoch, batch)
