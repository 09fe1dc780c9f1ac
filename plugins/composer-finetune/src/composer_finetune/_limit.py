"""Ending a run when its time is up."""

from __future__ import annotations

from composer_core.callback import Callback
from composer_core.logger import Logger
from composer_core.state import State


class TimeLimit(Callback):
    """Ends the fit once it has trained for ``seconds``, whatever is left of its schedule."""

    def __init__(self, seconds: float) -> None:
        if not seconds > 0:
            raise ValueError(f"A time limit is above zero seconds, not {seconds!r}.")
        self.seconds = seconds

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.total_wct.total_seconds() >= self.seconds:
            state.stop_training()
