"""What a comparison or a search has done so far, as plain data that outlives a kill."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from composer_core.file_helpers import written_whole

FORMAT_VERSION = 1

Tables = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Metric:
    """What quality means. ``sign`` is 1 if more is better, and -1 if less is."""

    name: str
    sign: int

    def reaches(self, score: float, target: float) -> bool:
        return self.sign * (score - target) >= 0

    def shifted(self, score: float, share: float) -> float:
        """Return a score that is better by a share of its size."""
        return score + self.sign * share * abs(score)


@dataclass(frozen=True)
class Run:
    """One recipe trained on one seed. A point of ``curve`` is (seconds of training, share of the run, score)."""

    stage: str  # "search" runs on the validation split, and "compare" on the recipe's own
    name: str
    seed: int
    status: str  # "done", "pruned" or "failed"
    seconds: float = 0.0
    wall_seconds: float = 0.0
    curve: list[list[float]] = field(default_factory=list)
    reason: str = ""

    @property
    def score(self) -> float:
        return self.curve[-1][2]

    def seconds_to(self, target: float, metric: Metric) -> float | None:
        return next((seconds for seconds, _, score in self.curve if metric.reaches(score, target)), None)


@dataclass
class Study:
    """The content of ``study.json``. ``question`` is what must stay the same for the study to be continued."""

    question: dict[str, Any]
    seconds_spent: float = 0.0
    recipes: dict[str, Tables] = field(default_factory=dict)
    points: dict[str, dict[str, Any]] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    winner: str | None = None

    @classmethod
    def open(cls, path: Path, question: dict[str, Any]) -> "Study":
        """Continue the study in this file, or begin one."""
        question = plain(question)
        if not path.exists():
            return cls(question)
        study = cls.read(path)
        if changed := [key for key in question if question[key] != study.question.get(key)]:
            raise ValueError(
                f"{path.parent} holds a study that differs in its {' and '.join(changed)}. "
                "Choose another output folder, or delete that one."
            )
        return study

    @classmethod
    def read(cls, path: Path) -> "Study":
        try:
            document = json.loads(path.read_text(encoding="utf-8"))
            if (version := document.pop("version")) == FORMAT_VERSION:
                return cls(**document | {"runs": [Run(**run) for run in document["runs"]]})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} is damaged or is not a study ({error}). Choose another output folder.") from error
        raise ValueError(
            f"{path} has version {version!r} of the study format, and this composer-tune reads version "
            f"{FORMAT_VERSION}. Upgrade composer-tune."
        )

    def runs_of(self, stage: str, name: str) -> list[Run]:
        return [run for run in self.runs if (run.stage, run.name) == (stage, name)]

    def finished(self, stage: str, name: str) -> list[Run]:
        return [run for run in self.runs_of(stage, name) if run.status == "done"]


def plain(value: Any) -> Any:
    """Return a value as it would be read back from JSON."""
    return json.loads(json.dumps(value, default=str))


def write_json(path: Path, record: Any) -> None:
    """Write a dataclass with the format's version."""
    document = {"version": FORMAT_VERSION, **dataclasses.asdict(record)}
    write_text(path, json.dumps(document, indent=1, default=str) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace a file whole or not at all."""
    with written_whole(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
