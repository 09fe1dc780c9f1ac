"""The loop's own share of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from composer_core.basics.serializable import Serializable


class Progress:
    """The parts of the loop that have state, such as the data's position and the schedulers.

    A checkpoint is read when the Trainer is built, but these parts exist only once a fit has its data. What was saved
    for them waits here until then, and is saved again unchanged if no fit comes.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, Any] = {}
        self.unsettled: list[Callable[[], None]] = []  # restoring that waits for callbacks to see FIT_START
        self.fits: Callable[[], list[dict[str, Any]]] = list  # the script's fits so far, for the manifest
        self.stopper: object = None  # the callback or method during whose event the stop was asked for
        self.stand_ins: dict[str, Any] = {}  # what is saved for callbacks that are ahead of a rerun script's clock
        self._parts: dict[str, Serializable] = {}

    def note_stopper(self, participant: object) -> None:
        """Keep the first to be named: the event in which it stopped the fit may be inside another's."""
        if self.stopper is None:
            self.stopper = participant

    def settle(self) -> None:
        """Finish restoring."""
        while self.unsettled:
            self.unsettled.pop(0)()

    def attach(self, name: str, part: Serializable) -> None:
        """Make ``part`` the one that is saved under ``name``, and give it what was waiting for it."""
        self._parts[name] = part
        if name in self.waiting:
            part.load_state_dict(self.waiting.pop(name))

    def state_of(self, name: str) -> dict[str, Any]:
        """Return one attached part's state."""
        return self._parts[name].state_dict()

    def collect(self) -> dict[str, Any]:
        """Return each part's state by name."""
        return {**{name: part.state_dict() for name, part in self._parts.items()}, **self.waiting}
