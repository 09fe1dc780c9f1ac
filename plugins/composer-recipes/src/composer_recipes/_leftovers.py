"""Find an earlier run's checkpoints and traces, so that replacing it spares the user's other files."""

import re
from collections.abc import Sequence
from pathlib import Path

from composer_core.checkpoint import CheckpointSaver, Folder, open_folder
from composer_core.file_helpers import format_name

Leftover = tuple[Folder, str]

_TRACES = r"(merged_trace|ep\d+-ba\d+-rank\d+)(-\d+)?\.json"


def leftovers(output: Path, savers: Sequence[CheckpointSaver], run_name: str) -> list[Leftover]:
    """Return the files of the runs in the folders of ``savers``, and those in the output's own two folders."""
    traces = open_folder(output / "traces")
    found = [(traces, name) for name in traces.names() if re.fullmatch(_TRACES, name)]
    default = CheckpointSaver(str(output / "checkpoints").replace("{", "{{").replace("}", "}}"))
    for saver in (*savers, default):
        folder = open_folder(format_name(saver.folder, run_name))
        found += [(folder, name) for name in saver.existing_files(run_name)]
    return found
