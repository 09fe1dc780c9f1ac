"""Log to Weights & Biases."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from composer_core.file_helpers import written_whole
from composer_core.state import State
from composer_logger_support import BackgroundDestination, Images, Record, Run, Sink

__all__ = ["WandBLogger"]

_STEP, _SENT = "trainer/step", "trainer/sent"
_DIGESTS_KEPT = 1000
_FLUSH = "x_transaction_log_flush_interval"


class WandBLogger(BackgroundDestination):
    """Logs to one W&B run from rank zero, with ``trainer/step`` as the charts' axis.

    Args:
        project: The W&B project.
        group: The group of runs.
        name: The run's name. Defaults to the Trainer's ``run_name``.
        entity: The user or team.
        tags: The run's tags.
        log_artifacts: Upload files, checkpoints among them, as artifacts.
        init_kwargs: Further arguments of ``wandb.init``, such as ``{'mode': 'offline'}``.
        log_interval: Ask for the loss of every this many batches.
    """

    keeps_checkpoints = True

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        name: str | None = None,
        entity: str | None = None,
        tags: Sequence[str] | None = None,
        log_artifacts: bool = False,
        init_kwargs: dict[str, Any] | None = None,
        *,
        log_interval: int = 1,
    ) -> None:
        super().__init__(log_interval)
        named = {"project": project, "group": group, "name": name, "entity": entity, "tags": tags}
        self._options = {**(init_kwargs or {}), **{key: value for key, value in named.items() if value is not None}}
        try:
            inspect.signature(wandb.init).bind(**self._options)
        except TypeError as error:
            raise TypeError(f"init_kwargs go to wandb.init, which {error}.") from None
        self.log_artifacts = log_artifacts

    def takes(self, kind: str, state: State) -> bool:
        """Rank zero logs, and files need ``log_artifacts``."""
        return state.is_rank_zero and (kind != "file" or self.log_artifacts)

    def make_sink(self, run: Run, *, is_resumed: bool) -> Sink:
        """Name the W&B run after this one, so that a resume finds it."""
        defaults: dict[str, Any] = {"name": run.name, "id": os.environ.get("WANDB_RUN_ID", run.id)}
        if is_resumed and not {"resume_from", "fork_from"} & set(self._options):
            defaults["resume"] = "allow"
        if _FLUSH in wandb.Settings.model_fields:  # by default, a kill costs an offline run its last 15 seconds
            defaults["settings"] = {_FLUSH: 0.25}
        # Without create_new, a second Trainer would log into the first one's run, or end a run of the user's.
        reinit = {} if wandb.run is None else {"reinit": "create_new"}
        return _WandBSink({**defaults, **reinit, **self._options}, is_resumed)


class _WandBSink(Sink):
    """A run's history cannot be cut back, so a resumed run passes over what it has sent before.

    In a fit, that is each name up to its last step. Outside one it is only the very same record, since another value
    at an old step is a new result, such as a checkpoint's score on other data.
    """

    def __init__(self, options: dict[str, Any], is_resumed: bool) -> None:
        self._options, self._is_resumed = options, is_resumed
        self._steps: dict[str, int] = {}
        self._digests: list[str] = []
        self._steps_before: dict[str, int] = {}
        self._digests_before: set[str] = set()

    def connect(self) -> None:
        self._run = wandb.init(**self._options)
        self._run.define_metric(_STEP, hidden=True)
        self._run.define_metric("*", step_metric=_STEP)
        # An offline run cannot read its summary back, so what was sent is also kept beside its folder.
        self._note = Path(self._run.dir).parents[1] / f"composer-{self._run.id}.json"
        if self._is_resumed and not self._run.disabled:
            offline = self._note.read_text() if self._note.exists() else "{}"
            sent = json.loads(offline if self._run.offline else self._run.summary.get(_SENT, "{}"))
            self._steps, self._digests = sent.get("steps", {}), sent.get("digests", [])
            self._steps_before, self._digests_before = dict(self._steps), set(self._digests)

    def write(self, records: Sequence[Record]) -> None:
        if records[0].kind == "hyperparameters":
            self._run.config.update(records[0].data, allow_val_change=True)
        elif records[0].kind == "file":
            self._upload(records[0])
        else:
            for step, group in itertools.groupby(records, key=lambda record: record.step):
                self._log(step, list(group))
            self._remember()

    def disconnect(self) -> None:
        with contextlib.suppress(ConnectionError):  # at exit, W&B has already finished the run and stopped its service
            self._run.finish()

    def _log(self, step: int, records: list[Record]) -> None:
        if new := {name: value for record in records for name, value in self._unsent(record).items()}:
            self._run.log({**new, _STEP: step})
        for record in records:
            if record.in_fit:
                names = record.data if record.kind in ("metrics", "traces") else [record.name]
                self._steps.update({name: max(step, self._steps.get(name, step)) for name in names})
            elif (digest := record.digest) not in self._digests:
                self._digests = [*self._digests, digest][-_DIGESTS_KEPT:]

    def _unsent(self, record: Record) -> dict[str, Any]:
        if not record.in_fit:
            return {} if record.digest in self._digests_before else _values(record)
        values = _values(record).items()
        return {name: value for name, value in values if record.step > self._steps_before.get(name, -1)}

    def _remember(self) -> None:
        self._run.summary[_SENT] = sent = json.dumps({"steps": self._steps, "digests": self._digests})
        if self._run.offline:
            with written_whole(self._note) as partial:
                partial.write_text(sent)

    def _upload(self, record: Record) -> None:
        name = re.sub(r"[^A-Za-z0-9_.-]", ".", record.path)[-128:]
        artifact = wandb.Artifact(
            name, type="model" if name.endswith(".pt") else "file", metadata={"step": record.step}
        )
        artifact.add_file(str(record.data), name=record.path.rpartition("/")[2])
        self._run.log_artifact(artifact)


def _values(record: Record) -> dict[str, Any]:
    if record.kind == "table":
        return {record.name: wandb.Table(record.data["columns"], record.data["rows"], allow_mixed_types=True)}
    if record.kind == "images":
        images = [_image(record.data, index) for index in range(len(record.data.pixels))]
        return {record.name: wandb.Table(["image"], [[one] for one in images]) if record.data.use_table else images}
    return dict(record.data)


def _image(images: Images, index: int) -> Any:
    labels = {"class_labels": images.class_labels} if images.class_labels else {}
    # W&B's masks are bytes, where an ignored pixel's -1 becomes 255.
    masks = {name: {"mask_data": batch[index].astype("uint8"), **labels} for name, batch in images.masks.items()}
    return wandb.Image(images.pixels[index], masks=masks or None)
