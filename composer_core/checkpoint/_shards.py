"""Checkpoints of a sharded model: gathered into the one file, or kept in a folder beside it.

In the second case the file holds a meta tensor in place of each sharded one, and the checksums of the folder's files.
It is written last, and the folder's name is new each time, so the checkpoint still exists whole or not at all.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import posixpath
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_core.basics import dist
from composer_core.basics._plain import map_with_paths
from composer_core.basics.hooks import call_hook
from composer_core.checkpoint._file import CheckpointError, DamagedCheckpointError
from composer_core.checkpoint._folder import SHARDS, Folder, LocalFolder, open_folder
from composer_core.checkpoint._patience import patiently
from composer_core.engine.parallel import Parallelism
from composer_core.engine.state import State
from composer_core.engine.weights import plain_name

_T = TypeVar("_T")
_Path = tuple[Any, ...]
_SHARD_FILE = re.compile(rf"(?P<owner>.+)\.[0-9a-f]{{8}}{re.escape(SHARDS)}/[^/]+")


def without_shards(contents: dict[str, Any], parallelism: Parallelism, folder: Folder, name: str) -> dict[str, Any]:
    """Gather or store the sharded tensors, and return what the file ``name`` is to hold. Every rank calls this."""
    shards: dict[str, Tensor] = {}
    placeholders: dict[str, Tensor] = {}

    def take_out(tensor: Tensor, path: _Path) -> Tensor | None:
        if not parallelism.is_shard(tensor):
            return tensor
        if not parallelism.saves_shards:
            whole = parallelism.gather(tensor)
            return whole.cpu() if dist.get_global_rank() == 0 else None
        key = "/".join(map(str, path))
        shards[key], placeholders[key] = tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return placeholders[key]

    contents = map_with_paths(take_out, contents)
    if not shards:
        return contents
    directory = f"{name}.{dist.from_rank_zero(lambda: secrets.token_hex(4))}{SHARDS}"
    checksums = _store_together(shards, parallelism, folder, directory)
    return {**contents, "shards": {"folder": posixpath.basename(directory), "files": checksums, "keys": placeholders}}


def _store_together(shards: dict[str, Tensor], parallelism: Parallelism, folder: Folder, name: str) -> dict[str, str]:
    """Return the checksums of all ranks' files. If one rank cannot store its own, all raise."""
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(folder.location(name) if isinstance(folder, LocalFolder) else scratch)
        files = _or_its_error(lambda: list(parallelism.write_shards(shards, directory)))
        own = patiently(lambda: _or_its_error(lambda: _store_own(files, directory, folder, name)))
    ranks = dist.all_gather_object(own)
    checksums = {file: checksum for rank in ranks if isinstance(rank, dict) for file, checksum in rank.items()}
    failure = next((rank for rank in ranks if isinstance(rank, str)), None)
    if failure is None and not dist.from_rank_zero(lambda: _sees_all(folder, name, checksums)):
        failure = "rank 0 cannot see the other ranks' files, so the folder is not shared by all machines"
    if failure is not None:
        if isinstance(folder, LocalFolder):
            shutil.rmtree(folder.location(name), ignore_errors=True)
        dist.barrier()
        raise CheckpointError(f"Could not write {folder.location(name)}: {failure}. Earlier checkpoints are intact.")
    return checksums


def _sees_all(folder: Folder, name: str, files: Mapping[str, str]) -> bool:
    return not isinstance(folder, LocalFolder) or all(Path(folder.location(name), file).exists() for file in files)


def _or_its_error(work: Callable[[], _T]) -> _T | str:
    try:
        return work()
    except (OSError, RuntimeError) as error:
        return str(error)


def _store_own(files: list[str] | str, directory: Path, folder: Folder, name: str) -> dict[str, str] | str:
    if isinstance(files, str):
        return files
    checksums = {file: _checksum(directory / file) for file in files}
    if not isinstance(folder, LocalFolder):
        for file in files:
            folder.store(f"{name}/{file}", functools.partial(shutil.move, directory / file))  # type: ignore[arg-type]
        folder.flush()
    return checksums


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def owner_of(name: str) -> str | None:
    """Return the checkpoint that a file is a shard of, if it is one."""
    match = _SHARD_FILE.fullmatch(name)
    return match and match["owner"]


def shard_names(contents: Mapping[str, Any], name: str) -> list[str]:
    """Return the names in its folder of the files that belong to the checkpoint ``name``."""
    record = contents.get("shards", {"files": ()})
    return [posixpath.join(posixpath.dirname(name), record["folder"], file) for file in record["files"]]


def verify_shards(contents: dict[str, Any], folder: Folder, name: str) -> None:
    """Check the files that belong to the checkpoint ``name``, and note where they are."""
    if (record := contents.get("shards")) is None:
        return
    if not all(_SHARD_FILE.fullmatch(own) for own in shard_names(contents, "")) or "/" in record["folder"]:
        raise CheckpointError(f"{folder.location(name)} names shards that are not beside it.")
    for shard, checksum in zip(shard_names(contents, name), record["files"].values(), strict=True):
        try:
            with folder.fetch(shard) as path:
                fault = None if _checksum(path) == checksum else "does not match its checksum"
        except FileNotFoundError:
            fault = "is missing"
        if fault:
            raise DamagedCheckpointError(
                f"{folder.location(name)} is damaged: its shard {folder.location(shard)} {fault}. Load an earlier "
                f"checkpoint. To move one, take its {SHARDS} folder along."
            )
    record["location"] = folder.location(posixpath.join(posixpath.dirname(name), record["folder"]))


def laid_out(saved: dict[str, Any], record: Mapping[str, Any] | None, state: State | None = None) -> dict[str, Any]:
    """Return a checkpoint's ``state`` with each tensor read in, and split as the run's parameter of its name is."""
    parallelism = (state and state.parallelism) or Parallelism()
    if record is None and not parallelism.is_sharded:
        return saved
    own = {} if state is None else {plain_name(name): value for name, value in state.model.state_dict().items()}
    key_of = {id(placeholder): key for key, placeholder in (record["keys"] if record else {}).items()}
    wanted: dict[str, Tensor] = {}

    def lay_out(tensor: Tensor, path: _Path) -> Tensor:
        depth = {"model": 1, "weight_sets": 2, "optimizers": 3}.get(path[0], len(path))  # where the parameter's name is
        part = parallelism.split_like(tensor, own.get(path[depth]) if depth < len(path) else None)
        return wanted.setdefault(key_of[id(tensor)], part) if id(tensor) in key_of else part

    saved = map_with_paths(lay_out, saved)
    if record is not None and wanted:
        _read(record, wanted)
    return saved


def _read(record: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    folder = open_folder(record["location"])
    with contextlib.ExitStack() as stack:
        files = {file: stack.enter_context(folder.fetch(file)) for file in record["files"]}
        if not call_hook("read_shards", files=files, tensors=tensors):
            raise CheckpointError(f"No plugin reads the shards in {record['location']}. Install composer-fsdp.")
