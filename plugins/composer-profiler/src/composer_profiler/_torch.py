"""Torch's own profiler, on the same schedule."""

from __future__ import annotations

import gzip
import os
import tempfile
from pathlib import Path

import torch

from composer_core.callback import Callback
from composer_core.file_helpers import written_whole
from composer_core.logger import Logger
from composer_core.state import State
from composer_profiler._files import TraceFiles


class TorchProfiler(Callback):
    """Records every operator and kernel of the active batches. The ``Profiler`` adds one from its ``torch_prof_*``.

    Args:
        folder: A local folder. Like the names, it is a template.
        filename: The name of one cycle's trace.
        remote_file_name: The name under which it goes to the loggers, or ``None``.
        overwrite: Replace a file of the same name, rather than add a number to the new one's.
        use_gzip: Compress the traces, and add ``.gz`` to their names.
        record_shapes: As in ``torch.profiler.profile``, like ``profile_memory``, ``with_stack`` and ``with_flops``.
        num_traces_to_keep: How many traces are left on disk; -1 is all.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = "{run_name}/torch_traces",
        filename: str = "rank{rank}.{batch}.pt.trace.json",
        remote_file_name: str | None = "{run_name}/torch_traces/rank{rank}.{batch}.pt.trace.json",
        *,
        overwrite: bool = False,
        use_gzip: bool = False,
        record_shapes: bool = False,
        profile_memory: bool = True,
        with_stack: bool = False,
        with_flops: bool = True,
        num_traces_to_keep: int = -1,
    ) -> None:
        self._suffix = ".gz" if use_gzip else ""
        self._files = TraceFiles(folder, self._with_suffix(filename), overwrite, num_traces_to_keep)
        self._remote_name = remote_file_name and self._with_suffix(remote_file_name)
        self._make = lambda: torch.profiler.profile(
            record_shapes=record_shapes, profile_memory=profile_memory, with_stack=with_stack, with_flops=with_flops
        )
        self._running: torch.profiler.profile | None = None

    def _with_suffix(self, name: str) -> str:
        return name.removesuffix(self._suffix) + self._suffix

    def init(self, state: State, logger: Logger) -> None:
        """Check that there is a schedule to follow, and the names."""
        if state.profiler is None:
            raise ValueError(
                "A TorchProfiler follows a Profiler's schedule. Pass profiler=Profiler(...) to the Trainer."
            )
        if sum(isinstance(callback, TorchProfiler) for callback in state.callbacks) > 1:
            raise ValueError(
                "Torch allows one profiler at a time. Set the Profiler's own through torch_prof_*, or turn it off "
                "with torch_prof_profile_memory=False and torch_prof_with_flops=False."
            )
        self._files.check(state, self._remote_name)

    def record(self, state: State, logger: Logger, is_on: bool) -> None:
        """Start recording, or stop and write the trace. The ``Profiler`` calls this between steps."""
        if is_on and self._running is None:
            self._running = self._make()
            self._running.start()
        elif not is_on and self._running is not None:
            running, self._running = self._running, None
            running.stop()
            self._save(running, state, logger)

    def _save(self, profile: torch.profiler.profile, state: State, logger: Logger) -> None:
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(str(Path(folder, "trace.json")))
            data = Path(folder, "trace.json").read_bytes()
        path = self._files.next_path(state)
        with written_whole(path) as partial:
            partial.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        for handler in state.profiler.trace_handlers:
            handler.process_chrome_json_trace_file(path)
        if self._remote_name:
            logger.upload_file(self._remote_name, path, overwrite=True)
        self._files.prune()

    def close(self, state: State, logger: Logger) -> None:
        """Write what a failed run had recorded."""
        self.record(state, logger, False)
