"""A finished run, which predicts, evaluates and exports."""

from __future__ import annotations

import copy
import functools
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from composer_core.device import get_device
from composer_core.hooks import call_hook
from composer_core.iter_helpers import ensure_tuple
from composer_core.state import State
from composer_core.targets import logits_of
from composer_core.weights import evaluation_weights
from composer_finetune._finding import find_labelled
from composer_finetune._folder import (
    MODEL,
    Finished,
    check_empty,
    model_folder_in,
    read_card,
    write_json,
    writing_model,
)
from composer_finetune._model import Pretrained
from composer_finetune._restoring import DescribedImages, restore, stored_inputs
from composer_finetune._scoring import score
from composer_finetune._sources.base import Encoder, Inputs
from composer_finetune._sources.opening import open_source
from composer_finetune._splitting import keep_scorable, prepare
from composer_finetune._task import Task
from composer_finetune._unlabelled import find_unlabelled
from composer_recipes import load_recipe, scores_of

if TYPE_CHECKING:
    from composer_finetune._language.run import LanguageRun

_AT_ONCE = 32


class _Predictor(NamedTuple):
    model: nn.Module
    encoder: Encoder
    task: Task
    input: Sequence[str] = ()
    label: Sequence[str] = ()


def load_run(folder: str | os.PathLike[str]) -> Run | LanguageRun:
    """Return the run that ``composer finetune`` or ``composer train`` left in a folder."""
    folder = Path(folder).expanduser()
    if (saved := model_folder_in(folder)) is not None:
        is_language = read_card(saved)["task"] == "language"
    else:
        recipe = load_recipe(folder / "recipe.toml")
        is_language = recipe.get("model.create_language_model") and recipe.get("data.language_data")
    if not is_language:
        return Run(folder)
    from composer_finetune._language.run import LanguageRun  # peft takes seconds to import

    return LanguageRun(folder)


class Run(Finished):
    """A finished run. Its model is loaded when it is first needed, and computes in float32."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if self._model_folder is None and load_recipe(folder / "recipe.toml").get("model.pretrained"):
            self._temporary = tempfile.TemporaryDirectory()  # composer train ran the recipe, or the run is unfinished
            self._model_folder = keep_best_model(folder, restore(folder).state, Path(self._temporary.name))

    @property
    def classes(self) -> list[str]:
        """The names of the model's outputs."""
        return list(self._predictor.task.classes)

    @functools.cached_property
    def _predictor(self) -> _Predictor:
        if self._model_folder is None:
            return _described(self.folder)
        card = read_card(self._model_folder)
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

    def export(self, format: str | None, output: str | os.PathLike[str]) -> Path:
        """Write a model that runs without Composer, and return its path.

        ``'huggingface'`` and ``'timm'`` are a folder that the model's own library loads. ``'onnx'``, ``'torch_export'``
        and ``'torchscript'`` are one file, beside which a ``.json`` has the classes and the preprocessing.
        """
        output, format = Path(output).expanduser(), format or "onnx"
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
        write_json(Path(f"{output}.json"), card)
        return output

    def _copy_model(self, format: str, output: Path) -> Path:
        own = open_source(str(self._model_folder)).format if self._model_folder else None
        if self._model_folder is None or format != own:
            formats = ", ".join(filter(None, ["onnx", "torch_export", "torchscript", own]))
            raise ValueError(f"This run's model cannot be exported as {format!r}. Its formats are {formats}.")
        check_empty(output)
        return Path(shutil.copytree(self._model_folder, output, dirs_exist_ok=True))


def keep_best_model(run: Path, state: State, parent: Path) -> Path:
    """Write a run's best weights under ``parent`` as their library does."""
    data = load_recipe(run / "recipe.toml").get("data.labelled_data", {})
    card = {"task": state.model.task.kind, "classes": state.model.task.classes, "separator": data.get("separator", "")}
    card |= {key: ensure_tuple(data.get(key)) for key in ("input", "label")}
    with writing_model(parent / MODEL, card) as folder, evaluation_weights(state):
        state.model.save(folder)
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
