"""Where each of a script's calls to ``fit`` ends."""

from __future__ import annotations

from typing import Any

from composer_core.basics.serializable import Serializable
from composer_core.basics.time import Time, Timestamp, TimeUnit
from composer_core.engine.state import State


class Fits(Serializable):
    """Each ``fit(duration=...)`` extends the target of the one before, counted from the script's start.

    The clock at which each call began is saved, so a script that is run again finds the same targets.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._starts: list[dict[str, Any]] = []
        self._calls = 0

    def begin(self, duration: Time | None, reset_time: bool, has_new_data: bool) -> bool:
        """Set the clock and the target for a call. Return ``False`` if the checkpoint shows it to be long done."""
        state = self._state
        keeps_target = bool(self._calls) and duration is None and not reset_time
        if keeps_target and len(self._starts) > self._calls:
            if not self._starts[self._calls].get("keeps_target"):
                return False
        elif keeps_target:
            if self.target_is_reached():
                raise ValueError(f"The run has reached {state.max_duration}. To train on, call fit(duration=...).")
            if not state.stop_requested:  # another try after an error, which a rerun of the script need not make
                self._set_clock(reset_time, has_new_data)
                return True
        index, self._calls = self._calls, self._calls + 1
        if index >= len(self._starts):  # otherwise the checkpoint was written during this call or a later one
            self._set_clock(reset_time, has_new_data)
            closes_earlier = reset_time or state.stop_requested  # the clock alone would not show them to be done
            flags = {
                "closes_earlier": closes_earlier,
                "follows_stop": state.stop_requested,
                "keeps_target": keeps_target,
            }
            self._starts.append({"timestamp": state.timestamp.state_dict(), **flags})
        if duration is not None:
            extends = index > 0 and not reset_time
            state.max_duration = duration + self._base(
                Timestamp(**self._starts[index]["timestamp"]), duration.unit, extends
            )
        later = self._starts[index + 1 :]
        if later and (self.target_is_reached() or any(start["closes_earlier"] for start in later)):
            state.stop_requested = later[0].get("follows_stop", False)  # the script may ask how the call ended
            return False
        del self._starts[index + 1 :]
        return True

    def _set_clock(self, reset_time: bool, has_new_data: bool) -> None:
        state = self._state
        if reset_time:
            state.timestamp = state.previous_timestamp = Timestamp()
        elif has_new_data:  # it is read from its start, as the same epoch
            state.timestamp = state.timestamp.to_next_epoch().copy(epoch=state.timestamp.epoch)

    def _base(self, start: Timestamp, unit: TimeUnit, extends: bool) -> float:
        """Return the previous target if it was reached, and else where the clock stood."""
        done, previous = start.count(unit), self._state.max_duration
        if unit is TimeUnit.EPOCH and (length := self._state.epoch_size.get(TimeUnit.BATCH)):
            done += min(int(start.batch_in_epoch) / length, 1)
        return min(done, previous.value) if extends and previous is not None and previous.unit is unit else done

    def target_is_reached(self) -> bool:
        """Whether the present call has trained for long enough."""
        state, target = self._state, self._state.max_duration
        assert target is not None
        if target.unit is TimeUnit.EPOCH and not isinstance(target.value, int):
            return state.reached(target)
        return bool(state.timestamp.count(target.unit) >= target.value)  # whole epochs end with the data, not its hint

    def state_dict(self) -> dict[str, Any]:
        return {"starts": self._starts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._starts = list(state["starts"])
