"""The names of one saver's files. A name says whose a file is only if no manifest lists it."""

from __future__ import annotations

import hashlib
import posixpath
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

from composer_core.basics.file_helpers import format_name, template_fields
from composer_core.basics.time import Timestamp

FILENAME = "ep{epoch}-ba{batch}-rank{rank}.pt"
COUNTS = ("batch", "sample", "token", "epoch")
_CLOCK_ORDER = (*COUNTS, "batch_in_epoch", "total_wct")


@dataclass(frozen=True)
class Naming:
    """A saver's templates in one run."""

    filename: str
    latest_filename: str | None
    best_filename: str
    run_name: str

    @property
    def _suffix(self) -> str:
        """Savers and runs that share a folder have different file names, and so a manifest each."""
        if self.filename == FILENAME:
            return ""
        series = f"{self.filename}/{self.run_name}" if "{run_name" in self.filename else self.filename
        return f"-{hashlib.sha256(series.encode(errors='replace')).hexdigest()[:8]}"

    @property
    def manifest(self) -> str:
        return f".run-manifest{self._suffix}.json"  # hidden, for programs that take the last of folder/*

    @property
    def lock(self) -> str:
        return f".run-manifest{self._suffix}.lock"

    @property
    def latest(self) -> str | None:
        return format_name(self.latest_filename, self.run_name, Timestamp()) if self.latest_filename else None

    def end_of(self, fit: int, beside: str = "") -> str:
        """Return the name for the end of a fit, where no ordinary checkpoint holds it."""
        return posixpath.join(posixpath.dirname(beside), f"end-of-fit{fit + 1}{self._suffix}.pt")

    def fitting(self, template: str, files: Iterable[str]) -> dict[str, dict[str, float]]:
        """Return the files that fit a template, oldest first, with the clock's fields in their names."""
        pattern, found = self._pattern(template), {}
        for name in files:
            if match := pattern.fullmatch(name):
                found[name] = {field: float(value) for field, value in match.groupdict().items()}
        return dict(sorted(found.items(), key=lambda item: [item[1].get(field, 0) for field in _CLOCK_ORDER]))

    def _pattern(self, template: str) -> re.Pattern[str]:
        """Return a pattern of the names that a template gives in this run, on any number of ranks."""
        fixed, pieces, seen = template_fields(self.run_name), [], set()
        for literal, field, spec, _ in string.Formatter().parse(template):
            pieces.append(re.escape(literal))
            if field in ("run_name", "rank"):
                pieces.append(re.escape(format(fixed[field], spec or "")))
            elif field is not None:
                group = "?:" if field in seen or field in fixed else f"?P<{field}>"
                pieces.append(rf" *({group}[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)")
                seen.add(field)
        return re.compile("".join(pieces))
