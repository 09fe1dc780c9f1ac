"""A finished run, which predicts, evaluates and exports."""

from __future__ import annotations

import copy
import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from composer_core.device import get_device
from composer_core.file_helpers import written_whole
from composer_core.hooks import call_hook
from composer_core.iter_helpers import ensure_tuple
from composer_core.targets import logits_of
from composer_core.weights import evaluation_weights
from composer_finetune._finding import find_labelled
from composer_finetune._model import Pretrained
from composer_finetune._restoring import DescribedImages, restore, stored_inputs
from composer_finetune._scoring import score
from composer_finetune._sources.base import Encoder, Inputs
from composer_finetune._sources.opening import open_source
from composer_finetune._splitting import keep_scorable, prepare
from composer_finetune._task import Task
from composer_finetune._unlabelled import find_unlabelled
from composer_recipes import load_recipe, scores_of

MODEL, _CARD, _CARD_VERSION = "model", "composer.json", 1
_AT_ONCE = 32


class _Predictor(NamedTuple):
    model: nn.Module
    encoder: Encoder
    task: Task
    input: Sequence[str] = ()
    label: Sequence[str] = ()


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Return the run that ``composer finetune`` or ``composer train`` left in a folder."""
    return Run(Path(folder).expanduser())


class Run:
    """A finished run. Its model is loaded when it is first needed, and computes in float32."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._model_folder = next((one for one in (folder / MODEL, folder) if (one / _CARD).is_file()), None)
        if self._model_folder is None and not (folder / "recipe.toml").is_file():
            raise FileNotFoundError(f"{folder} is not a run's folder: it has no recipe.toml. Give what --output named.")
        if self._model_folder is None and load_recipe(folder / "recipe.toml").get("model.pretrained"):
            self._temporary = tempfile.TemporaryDirectory()  # composer train ran the recipe, or the run is unfinished
            self._model_folder = keep_best_model(folder, Path(self._temporary.name))

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of ``summary.json``."""
        return dict(json.loads((self.folder / "summary.json").read_bytes()))

    @property
    def classes(self) -> list[str]:
        """The names of the model's outputs."""
        return list(self._predictor.task.classes)

    @functools.cached_property
    def _predictor(self) -> _Predictor:
        if self._model_folder is None:
            return _described(self.folder)
        card = json.loads((self._model_folder / _CARD).read_bytes())
        if card["version"] > _CARD_VERSION:
            raise ValueError(f"{self._model_folder} was written by a later release. Upgrade composer-finetune.")
        source, task = (
            open_source(str(self._model_folder)),
            Task(card["task"], tuple(card["classes"]), card["separator"]),
        )
        return _Predictor(Pretrained(source, task).eval(), source, task, card["input"], card["label"])

    @torch.no_grad()
    def outputs(self, inputs: Inputs) -> Tensor:
        """Return the logits, or a regression's values. An input is a tuple: a path, a picture, or one or two texts."""
        model, encoder, *_ = self._predictor
        device = get_device(None)
        model.to(device.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        lengths = torch.tensor([0 if encoder.takes_images else sum(map(len, one)) for one in inputs])
        order = lengths.argsort(stable=True)
        batches = (encoder.encode([inputs[at] for at in rows.tolist()]) for rows in order.split(_AT_ONCE))
        return torch.cat([model(device.batch_to_device(batch)).float().cpu() for batch in batches])[order.argsort()]

    def predict(self, data: Any, input: str | Sequence[str] = ()) -> list[dict[str, Any]]:
        """Return the ``input``, ``prediction`` and ``confidence`` of each sample. An unreadable one has ``None``.

        Args:
            data: A folder of images, an image, a table or a text file; or a list of paths, pictures, texts or pairs.
            input: A table's column, or the two of a pair. Defaults to those of training.
        """
        _, encoder, task, own_columns, _ = self._predictor
        rows = find_unlabelled(data, encoder.takes_images, ensure_tuple(input), own_columns)
        sound = [row.inputs for row in rows if row.inputs is not None]
        results = iter(task.decode(self.outputs(sound)) if sound else ())
        pairs = (next(results) if row.inputs is not None else (None, None) for row in rows)
        return [
            {**row.shown, "prediction": prediction, "confidence": confidence}
            for row, (prediction, confidence) in zip(rows, pairs, strict=True)
        ]

    def evaluate(
        self,
        data: str | os.PathLike[str] | None = None,
        input: str | Sequence[str] = (),
        label: str | Sequence[str] = (),
    ) -> dict[str, float]:
        """Return the metrics on labelled data, or on its test split if it has splits. It defaults to the run's own."""
        if self._model_folder is None and (data is None or "image" not in stored_inputs(self.folder)):
            if input or label:
                raise ValueError("This run's own loader reads the data, so --input and --label do not apply.")
            trainer = restore(self.folder, {"data.root": str(data)} if data else {}, with_data=True)
            trainer.eval()
            return scores_of(trainer.state)
        _, encoder, task, own_input, own_label = self._predictor
        root = Path(data or load_recipe(self.folder / "recipe.toml").get("data.root")).expanduser()
        found = find_labelled(
            root, encoder.takes_images, ensure_tuple(input), ensure_tuple(label), (own_input, own_label)
        )
        if data is None:
            prepare(found, task, encoder.takes_images)
        keep_scorable(found, task)
        for note in found.notes():
            warnings.warn(f"Left out {note}", stacklevel=2)
        samples = next((found.splits[split] for split in ("test", "val", "train") if split in found.splits), None)
        if samples is None:
            raise ValueError(f"{root} has no sample that can be scored. The classes are {', '.join(task.classes)}.")
        outputs = self.outputs([sample.inputs for sample in samples])
        return score(task, outputs, task.encode([sample.label for sample in samples]))

    def export(self, format: str, output: str | os.PathLike[str]) -> Path:
        """Write a model that runs without Composer, and return its path.

        ``'huggingface'`` and ``'timm'`` are a folder that the model's own library loads. ``'onnx'``, ``'torch_export'``
        and ``'torchscript'`` are one file, beside which a ``.json`` has the classes and the preprocessing.
        """
        output = Path(output).expanduser()
        if not any(call_hook("can_export", save_format=format, options={})):
            return self._copy_model(format, output)
        if self._model_folder is None and "image" not in stored_inputs(self.folder):
            trainer = restore(self.folder, with_data=True)
            return Path(trainer.export_for_inference(format, output, next(iter(trainer.state.sample_batches(1)))))
        model, encoder, task, columns, _ = self._predictor
        texts = [("a text",) * len(columns), ("a text that is a little longer",) * len(columns)]
        batch = encoder.encode([(Image.effect_noise((64, 64), 64),)] * 2 if encoder.takes_images else texts)
        options = {"onnx": {"output_names": ["logits"]}}.get(format, {})
        options |= {} if encoder.takes_images or format == "torchscript" else {"dynamic_dims": [0, 1]}  # type: ignore[list-item]
        call_hook(
            "export_model", model=model, save_format=format, save_path=str(output), sample_input=batch, options=options
        )
        card = {"task": task.kind, "classes": task.classes, "preprocessing": encoder.describe()}
        with written_whole(f"{output}.json") as partial:
            partial.write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")
        return output

    def _copy_model(self, format: str, output: Path) -> Path:
        own = open_source(str(self._model_folder)).format if self._model_folder else None
        if self._model_folder is None or format != own:
            formats = ", ".join(filter(None, ["onnx", "torch_export", "torchscript", own]))
            raise ValueError(f"This run's model cannot be exported as {format!r}. Its formats are {formats}.")
        if output.exists() and (output.is_file() or any(output.iterdir())):
            raise FileExistsError(f"{output} exists already. Choose another --output.")
        return Path(shutil.copytree(self._model_folder, output, dirs_exist_ok=True))


def keep_best_model(run: Path, parent: Path) -> Path:
    """Write a run's best weights under ``parent`` as their library does, and last the card that marks them whole."""
    state, data = restore(run).state, load_recipe(run / "recipe.toml").get("data.labelled_data", {})
    folder, task = parent / MODEL, state.model.task
    folder.mkdir(exist_ok=True)
    (folder / _CARD).unlink(missing_ok=True)
    with evaluation_weights(state):
        state.model.save(folder)
    columns = {key: ensure_tuple(data.get(key)) for key in ("input", "label")}
    card = {
        "version": _CARD_VERSION,
        "task": task.kind,
        "classes": task.classes,
        "separator": data.get("separator", ""),
    }
    with written_whole(folder / _CARD) as partial:
        partial.write_text(json.dumps(card | columns, indent=2) + "\n", encoding="utf-8")
    return folder


class _OnImages(nn.Module):
    """Gives a model that takes ``(images, labels)`` the images alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Tensor:
        return logits_of(self.model((batch["pixel_values"], None)))


def _described(folder: Path) -> _Predictor:
    if "image" not in (inputs := stored_inputs(folder)):
        raise ValueError(
            f"The data of the run in {folder} does not say how a file becomes an input. Predict with Trainer.predict, "
            "or give the loader a method describe_inputs()."
        )
    state, encoder = restore(folder).state, DescribedImages(inputs["image"])
    with evaluation_weights(state):
        model = _OnImages(copy.deepcopy(state.model)).cpu().eval()
    shape = model(encoder.encode([(Image.new("RGB", (8, 8)),)])).shape
    if len(shape) != 2 or shape[1] < max(len(inputs["classes"]), 2):
        raise ValueError(f"The run in {folder} is not a classifier of images: its output has the shape {tuple(shape)}.")
    classes = (*inputs["classes"], *map(str, range(len(inputs["classes"]), shape[1])))
    return _Predictor(model, encoder, Task("binary" if len(classes) == 2 else "multiclass", classes))
