"""Look for the recipe that reaches an aim soonest on the validation split.

Every decision follows from the stored runs, so a search that was killed goes on where it was.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from composer_tune._proposals import bounded_length, dropping, neighbours
from composer_tune._session import EVALUATIONS, Session
from composer_tune._space import Point, Space, in_words
from composer_tune._statistics import QUALITY_THRESHOLD
from composer_tune._study import Run

START = "start"

_OPENING_LENGTH = 0.5
_SEEDS_TO_TRUST = 2
_LOG_TIME_PER_SHORTFALL = 30  # a rule of thumb for ranking: 1% of the score is worth about a third more time
_COST_OF_MISSING = 0.1
_COST_PER_METHOD = 0.02  # so that a method that does nothing is not kept by luck
_SURPLUS_TO_SHORTEN = 0.01
_TOO_SLOW = 1.6
_FAR_BEHIND = 0.15
_RESERVE_FACTOR = 1.25
_BUDGET_SHARE_FOR_SECOND_START = 0.05


@dataclass(frozen=True)
class Candidate:
    """A point whose runs all finished. ``surplus`` is by what share of the aim its mean score is better."""

    name: str
    point: Point
    runs: list[Run]
    surplus: float

    @property
    def seconds(self) -> float:
        return fmean(run.seconds for run in self.runs)

    @property
    def wall_seconds(self) -> float:
        return fmean(run.wall_seconds for run in self.runs)

    @property
    def cost(self) -> float:
        """A guess at the logarithm of its time to the aim. A surplus counts for less than a shortfall."""
        gap = -_LOG_TIME_PER_SHORTFALL * self.surplus
        quality = gap + _COST_OF_MISSING if gap > 0 else max(gap / 2, -0.7)
        return math.log(self.seconds) + quality + _COST_PER_METHOD * len(self.point["algorithms"])


class Search:
    """Tries points until only the time to confirm a winner on ``seeds`` fresh seeds is left."""

    def __init__(self, session: Session, space: Space, target: float | None, holdout: float, seeds: int) -> None:
        self._session, self._study, self._space = session, session.study, space
        self._target, self._holdout, self._seeds = target, holdout, seeds
        self._first_seed = space.recipe(space.origin).get("trainer.seed")

    @property
    def trials(self) -> int:
        return len({run.name for run in self._study.runs if run.stage == "search"} - {START})

    @property
    def aim(self) -> float | None:
        """The target, or else the start's score, with a margin against the luck of choosing among noisy runs."""
        scores = [run.score for run in self._study.finished("search", START)]
        target = fmean(scores) if self._target is None and scores else self._target
        return None if target is None else self._session.metric.shifted(target, QUALITY_THRESHOLD)

    def run(self, most_trials: float) -> None:
        if not self._measure_start():
            return
        self._session.say(f"Aiming at {self.aim:.4f} on the validation split")
        for point, prunable in self._plan():
            name = self._name_of(point)
            if name is None and self.trials >= most_trials:
                return
            if not self._has_time() or not self._try(name or f"trial {self.trials + 1}", point, prunable):
                return

    def winner(self) -> str | None:
        """Return the candidate worth confirming, if any looks better than the start."""
        candidates = self._candidates()
        if START not in (by_name := {one.name: one for one in candidates}):
            return None
        start = by_name[START]
        bar = min(start.surplus, 0) if self._target is not None else 0
        for least in (0, bar - QUALITY_THRESHOLD):  # without the margin, and as good as the start, if need be
            rivals = [one for one in candidates if one is not start and one.surplus >= least]
            rivals = [one for one in rivals if one.seconds < start.seconds or bar < -QUALITY_THRESHOLD < one.surplus]
            if rivals:
                trusted = [one for one in rivals if len(one.runs) >= _SEEDS_TO_TRUST] or rivals
                return min(trusted, key=lambda one: one.cost if least else one.seconds).name
        return None

    def _measure_start(self) -> bool:
        self._study.points[START], recipe = self._space.origin, self._space.recipe(self._space.origin)
        for seed in range(self._first_seed, self._first_seed + _SEEDS_TO_TRUST):
            run = self._session.run("search", START, recipe, seed, holdout=self._holdout, evaluations=EVALUATIONS // 2)
            if run is not None and run.status == "failed":
                self._study.runs.remove(run)  # so that it is tried again once the cause is mended
                self._session.save()
                raise recipe.error(f"the starting recipe failed: {run.reason}")
            if run is None or run.wall_seconds > _BUDGET_SHARE_FOR_SECOND_START * self._session.seconds_left:
                break
        return bool(self._study.finished("search", START))

    def _plan(self) -> Iterator[tuple[Point, bool]]:
        """Yield each point to run, and whether it may be pruned."""
        opening = self._space.with_time_savers(self._space.origin) | {"length": _OPENING_LENGTH}
        others = [opening | {"optimizer": optimizer} for optimizer in list(self._space.optimizers()) or [{}]]
        for point in [*self._space.planned(), *others]:
            if self._name_of(point) is None:
                yield point, True
        while True:
            leader = min(self._candidates(), key=lambda one: one.cost)
            if owed := self._unverified(leader) or self._refitted(leader):
                yield owed, False
            elif new := next((one for one in self._near(leader) if self._name_of(one) is None), None):
                yield new, True
            else:
                return

    def _near(self, leader: Candidate) -> Iterator[Point]:
        """First ask whether each added method earns its place, and try other rates and batch sizes. Then explore."""
        points = list(self._study.points.values())
        added = [name for name in leader.point["algorithms"] if name not in self._space.origin["algorithms"]]
        untested = [
            name
            for name in added
            if not any(name in point["algorithms"] and dropping(point, name) in points for point in points)
        ]
        costs = {one.name: one.cost for one in self._candidates()}
        history = [(point, costs.get(name, max(costs.values()))) for name, point in self._study.points.items()]
        dropped = (dropping(leader.point, name) for name in untested)
        return itertools.chain(dropped, self._rescaled(leader), neighbours(self._space, leader.point, history))

    def _rescaled(self, leader: Candidate) -> Iterator[Point]:
        """Each batch size and rate is tried once, whatever the methods beside it."""
        points = self._study.points.values()
        sizes, optimizers = [one.get("batch") for one in points], [one["optimizer"] for one in points]
        yield from (one for one in self._space.other_batch_sizes(leader.point) if one["batch"] not in sizes)
        yield from (one for one in self._space.other_rates(leader.point) if one["optimizer"] not in optimizers)

    def _unverified(self, leader: Candidate) -> Point | None:
        """The best of many noisy runs is probably lucky, so it runs again before anything is built on it."""
        for one in (self._champion(), leader):
            if one is not None and one.name != START and len(one.runs) < _SEEDS_TO_TRUST:
                return one.point
        return None

    def _refitted(self, leader: Candidate) -> Point | None:
        """Return the leader with a schedule that should end just at the aim, unless that has been tried."""
        if leader.name == START and self._target is None:
            return None
        alike = [one for one in self._candidates() if one.point | {"length": 1} == leader.point | {"length": 1}]
        alike.sort(key=lambda one: one.point["length"])
        base = next((one for one in alike if one.surplus >= 0), alike[-1])
        if base.surplus >= 0 and (base is not alike[0] or base.surplus < _SURPLUS_TO_SHORTEN):
            return None
        factor = math.exp(min(-_LOG_TIME_PER_SHORTFALL * base.surplus, 1))
        factor = max(factor, 0.65) if base.surplus >= 0 else min(max(factor, 1.2), 1.7)
        if (champion := self._champion()) and base.seconds * factor > champion.seconds:
            return None
        point = base.point | {"length": bounded_length(base.point["length"] * factor)}
        return point if self._name_of(point) is None else None

    def _try(self, name: str, point: Point, prunable: bool) -> bool:
        seed = self._first_seed + len(self._study.runs_of("search", name))
        job = {"holdout": self._holdout, "evaluations": 2, **(self._limits(point) if prunable else {})}
        reserve, recipe = self._reserve(), self._space.recipe(point)
        self._study.points[name] = point
        run = self._session.run("search", name, recipe, seed, reserve=reserve, note=in_words(point), **job)
        if not self._study.runs_of("search", name):
            del self._study.points[name]
        return run is not None

    def _limits(self, point: Point) -> dict[str, Any]:
        """A trial is hopeless if it takes far longer than the leader needs, or is far behind its like at half time."""
        leader, *_ = ranked = sorted(self._candidates(), key=lambda one: one.cost)
        needed = max(leader.seconds, math.exp(min(leader.cost, math.log(4 * leader.seconds))))
        limits = {"most_seconds": _TOO_SLOW * needed}
        # Methods bend the curve: on small images a run scores badly until just before its end.
        if alike := [one for one in ranked if one.point["algorithms"] == point["algorithms"]][:3]:
            metric = self._session.metric
            halfway = [min(one.runs[0].curve, key=lambda mark: abs(mark[1] - 0.5))[2] for one in alike]
            limits["least_score"] = metric.shifted(min(halfway, key=lambda score: metric.sign * score), -_FAR_BEHIND)
        return limits

    def _reserve(self) -> float:
        """The time to confirm: both recipes on each seed, with all of the training data."""
        walls = {one.name: one.wall_seconds for one in self._candidates()}
        winner = walls.get(self.winner() or "", walls[START] / 2)
        return _RESERVE_FACTOR * self._seeds * (walls[START] + winner) / (1 - self._holdout)

    def _has_time(self) -> bool:
        recent = [run.wall_seconds for run in self._study.runs if run.name != START][-5:] or [0]
        return self._session.seconds_left - self._reserve() > median(recent)

    def _champion(self) -> Candidate | None:
        return min((one for one in self._candidates() if one.surplus >= 0), key=lambda one: one.seconds, default=None)

    def _candidates(self) -> list[Candidate]:
        aim, sign, candidates = self.aim or 0.0, self._session.metric.sign, []
        for name, point in self._study.points.items():
            runs = self._study.runs_of("search", name)
            if runs and all(run.status == "done" for run in runs):
                surplus = sign * (fmean(run.score for run in runs) - aim) / (abs(aim) or 1)
                candidates.append(Candidate(name, point, runs, surplus))
        return candidates

    def _name_of(self, point: Point) -> str | None:
        return next((name for name, other in self._study.points.items() if other == point), None)
