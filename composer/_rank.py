"""What the launcher runs as each rank: the script, tied to the launcher's life, with errors in a useful order."""

import os
import re
import runpy
import signal
import sys
import time
from collections.abc import Mapping
from typing import NoReturn

from composer_core.basics._processes import die_with_parent

FIELDS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK")
LOST_CONTACT = 75  # EX_TEMPFAIL
TIMED_OUT = 76  # EX_PROTOCOL
_PEER_IS_GONE = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe)", re.DOTALL)
_PEER_IS_LATE = re.compile(r"gloo.*(Timed out waiting|(Read|Write|Application) timeout)", re.DOTALL)


def main(launcher: str, stdout: str, stderr: str, kind: str, target: str, *arguments: str) -> None:
    """Run the target as Python itself would."""
    _die_with(int(launcher))
    for descriptor, template in ((1, stdout), (2, stderr)):
        if template and os.environ["LOCAL_RANK"] != "0":
            _redirect(descriptor, output_path(template, os.environ))
    if os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    sys.argv = [target, *arguments]
    try:
        _run(kind, target)
    except Exception as error:
        if isinstance(error, RuntimeError) and _PEER_IS_GONE.search(str(error)):
            _give_way(LOST_CONTACT)
        _show(error)
        if isinstance(error, RuntimeError) and _PEER_IS_LATE.search(str(error)):
            _give_way(TIMED_OUT)
        sys.exit(1)


def _run(kind: str, target: str) -> None:
    if kind == "program":
        os.execvp(target, sys.argv)
    elif kind == "command":
        sys.argv.insert(0, "composer")
        runpy.run_module("composer", run_name="__main__")
    elif kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        runpy.run_path(os.path.abspath(target), run_name="__main__")


def _die_with(launcher: int) -> None:
    """Each rank has a session of its own, so it would train on if the launcher were killed outright."""
    die_with_parent()
    if os.getppid() != launcher:
        sys.exit("composer: the launcher is gone")


def output_path(template: str, environment: Mapping[str, str]) -> str:
    """Return the file that ``--stdout`` or ``--stderr`` names for a rank."""
    fields = {name.lower(): int(environment[name]) for name in FIELDS}
    try:
        return template.format(**fields)
    except (LookupError, ValueError, AttributeError, TypeError):
        raise ValueError(f"Cannot fill in the file name {template!r}. Its fields are {', '.join(fields)}.") from None


def _redirect(descriptor: int, path: str) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "ab") as file:  # a restarted job must not erase why it had to restart
        os.dup2(file.fileno(), descriptor)


def _give_way(status: int) -> NoReturn:
    """Leave quietly, and late enough for the rank that is the cause to show its error before the job is stopped."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))
    try:
        time.sleep(2)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(status)


def _show(error: Exception) -> None:
    """Show the traceback from the user's first frame on."""
    trace = error.__traceback__
    while trace is not None and (trace.tb_frame.f_globals is globals() or trace.tb_frame.f_globals is vars(runpy)):
        trace = trace.tb_next
    sys.last_value = error.with_traceback(trace)
    sys.excepthook(type(error), error, trace)


if __name__ == "__main__":
    main(*sys.argv[1:])
