"""The loading of one batch, now or only when it is asked for."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from composer_core.data._feed import Fetched


class Job(NamedTuple):
    """One rank's part of a batch, with its place in the run: all that its randomness depends on."""

    items: list[Any]
    place: tuple[int, ...]
    is_filler: bool


def deferred(jobs: Iterator[Job], load: Callable[[Iterator[Job]], Iterator[Fetched]], ahead: int) -> Iterator[Fetched]:
    """Yield each batch as a function that loads it.

    Workers start at the first batch that is wanted, and stop once all the ``ahead`` that they loaded are passed over.
    """
    loading: Iterator[Fetched] | None = None
    passed = 0

    def load_now(from_here: Iterator[Job]) -> Any:
        nonlocal loading, passed
        if loading is None:
            loading, passed = load(from_here), 0
        fetched = next(itertools.islice(loading, passed, None))
        passed = -1
        return fetched.batch

    while True:
        jobs, from_here = itertools.tee(jobs)
        if (job := next(jobs, None)) is None:
            return
        yield Fetched(functools.cache(functools.partial(load_now, from_here)), job.is_filler, job.items)
        passed += 1
        if passed > ahead:
            loading = None
