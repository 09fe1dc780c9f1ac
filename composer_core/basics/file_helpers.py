"""File names made from templates such as ``{run_name}/ep{epoch}-rank{rank}.pt``."""

from __future__ import annotations

import os
import re
from typing import Any

from composer_core import dist
from composer_core.time import Timestamp


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether a location names a protocol, as ``s3://bucket/key`` does."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", str(path)) is not None


def template_fields(run_name: str, timestamp: Timestamp | None = None) -> dict[str, Any]:
    """Return what a template may name: the run, the ranks and, given a timestamp, each of its fields."""
    return {
        "run_name": re.sub(r"[/\\\x00-\x1f]|^\.(?=\.?$)", "_", run_name),  # a name, never a way out of the folder
        "rank": dist.get_global_rank(),
        "local_rank": dist.get_local_rank(),
        "node_rank": dist.get_node_rank(),
        "world_size": dist.get_world_size(),
        "local_world_size": dist.get_local_world_size(),
        **({} if timestamp is None else timestamp.state_dict()),
    }


def format_name(template: str | os.PathLike[str], run_name: str, timestamp: Timestamp | None = None) -> str:
    """Fill in a template with :func:`template_fields`."""
    fields = template_fields(run_name, timestamp)
    try:
        return str(template).format(**fields)
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError(
            f"Cannot fill in {str(template)!r} ({error}). It may use {', '.join(f'{{{name}}}' for name in fields)}; "
            "write a literal brace twice."
        ) from None
