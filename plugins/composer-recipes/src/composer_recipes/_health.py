"""Failing the command for a run that diverged."""

from composer_core.callback import Callback
from composer_core.logger import Logger
from composer_core.state import State
from composer_core.trainer import NonFiniteError, divergence


class Health(Callback):
    """Looks at the weights that a run ends with, or that it loads if it has ended before."""

    _fault: str | None = None

    def after_load(self, state: State, logger: Logger) -> None:
        self._fault = divergence(state)

    fit_end = after_load

    def check(self) -> None:
        if self._fault is not None:
            raise NonFiniteError(self._fault)
