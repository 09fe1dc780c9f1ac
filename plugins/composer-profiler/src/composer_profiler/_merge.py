"""Joining Chrome traces of several ranks, and torch's, on one time axis."""

from __future__ import annotations

import gzip
import json
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from composer_core.file_helpers import written_whole

Trace = dict[str, Any]
BASE = "baseTimeNanoseconds"  # torch's name for the moment that a trace's times count from


def read_trace(path: Path) -> Trace:
    """Read a trace, gzipped or not."""
    data = path.read_bytes()
    trace: Trace = json.loads((gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode(errors="replace"))
    return trace


def write_trace(path: Path, trace: Trace) -> None:
    """Write a trace whole or not at all, gzipped if the name ends in ``.gz``."""
    data = json.dumps(trace, separators=(",", ":")).encode()
    with written_whole(path) as partial:
        partial.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def merge(traces_by_rank: Sequence[Sequence[Trace]]) -> Trace:
    """Return one trace, in which each rank has a process for its markers and one for each that torch saw."""
    base = min((trace.get(BASE, 0) for traces in traces_by_rank for trace in traces), default=0)
    processes: dict[Hashable, int] = {}
    numbers: dict[Hashable, int] = {}
    events: list[dict[str, Any]] = []
    for rank, traces in enumerate(traces_by_rank):
        for index, trace in enumerate(traces):
            for event in _shifted(trace, (trace.get(BASE, 0) - base) // 1000):
                name = f"Rank {rank}" if "composer" in trace else f"Rank {rank}, torch {event.get('pid')}"
                event["pid"] = processes.setdefault(name, len(processes) + 1)
                if not isinstance(event.get("tid"), int):  # viewers want numbers, and torch has names too
                    event["tid"] = numbers.setdefault(event.get("tid"), len(numbers) + 1)
                if "id" in event:  # each file numbers its arrows from one
                    event["id"] = numbers.setdefault((rank, index, event["id"]), len(numbers) + 1)
                events.append(event)
    names = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for name, pid in processes.items()]
    events.sort(key=lambda event: (event.get("ts", 0), -event.get("dur", 0)))
    return {"traceEvents": names + events, BASE: base, "displayTimeUnit": "ms"}


def _shifted(trace: Trace, microseconds: int) -> Iterator[dict[str, Any]]:
    for event in trace["traceEvents"]:
        if not (event.get("ph") == "M" and event.get("name", "").startswith("process_")):
            yield {**event, "ts": event["ts"] + microseconds} if "ts" in event else dict(event)
