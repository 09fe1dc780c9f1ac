import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import composer
from composer._cli import main
from composer_finetune._limit import TimeLimit

ON_CPU = {"trainer.device": "cpu", "trainer.precision": "fp32", "trainer.progress_bar": False}
SHORT = {**ON_CPU, "trainer.max_duration": "2ep"}


def command(*arguments):
    return main(list(map(str, arguments)))


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def photo_run(tmp_path_factory, image_model, write_photos):
    """A run that was moved, and whose data and pretrained model are gone."""
    folder = tmp_path_factory.mktemp("photos")
    write_photos(folder / "data/train", 12), write_photos(folder / "data/test", 4)
    (folder / "data/train/red/broken.jpg").write_text("not a photo")
    shutil.copytree(image_model, folder / "pretrained")
    settings = [f"--set={key}={json.dumps(value)}" for key, value in SHORT.items()]
    assert command("finetune", folder / "pretrained", folder / "data", "--output", folder / "run", *settings) == 0
    shutil.rmtree(folder / "data"), shutil.rmtree(folder / "pretrained")
    return (folder / "run").rename(folder / "moved")


def test_the_score_is_on_the_test_split_and_the_unreadable_are_named(photo_run):
    summary = composer.load_run(photo_run).summary
    assert (summary["score_name"], summary["score"], summary["split"]) == ("Accuracy", 1.0, "test")
    assert summary["left_out"] == {"unreadable": ["train/red/broken.jpg"]}


def test_a_moved_run_predicts_and_evaluates(photo_run, tmp_path, write_photos, capsys):
    photos = write_photos(tmp_path / "new", 2)
    (tmp_path / "new/empty.png").touch()
    with pytest.warns(UserWarning, match="1 unreadable: .*empty.png"):
        assert command("predict", photo_run, tmp_path / "new", "--output", tmp_path / "out.csv") == 0
    expected = {str(path): colour.replace("=", "'=") for path, colour in photos.items()}
    predicted = {row["input"]: row["prediction"] for row in rows_of(tmp_path / "out.csv")}
    assert predicted == {**expected, str(tmp_path / "new/empty.png"): ""}
    assert command("eval", photo_run, tmp_path / "new", "--json") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["Accuracy"] == 1


def test_a_photo_is_turned_as_its_tag_says(photo_run, tmp_path):
    upright, tags = Image.radial_gradient("L").crop((0, 0, 200, 120)).convert("RGB"), Image.Exif()
    tags[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "lying.png", exif=tags)
    outputs = composer.load_run(photo_run).outputs([(tmp_path / "lying.png",), (upright,), (upright.rotate(180),)])
    assert torch.allclose(outputs[0], outputs[1]) and not torch.allclose(outputs[1], outputs[2])


def test_timm_and_onnxruntime_give_the_same_logits(photo_run, tmp_path, write_photos):
    photos = list(write_photos(tmp_path, 1))
    assert command("export", photo_run, "--format", "timm", "--output", tmp_path / "timm") == 0
    assert command("export", photo_run, "--format", "onnx", "--output", tmp_path / "model.onnx") == 0
    network = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images, ours = torch.stack([transform(Image.open(path)) for path in photos]), composer.load_run(photo_run)
    expected = ours.outputs([(path,) for path in photos])
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"pixel_values": images.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert (
        json.loads((tmp_path / "model.onnx.json").read_text())["classes"] == ours.classes == ["=blue", "green", "red"]
    )


def finetune_texts(text_model, folder, rows, **options):
    pandas.DataFrame(rows, columns=["text", "label"]).to_csv(folder / "data.csv", index=False)
    options["settings"] = SHORT | options.get("settings", {})
    return composer.finetune(text_model, folder / "data.csv", folder / "run", **options)


def test_texts_train_export_to_transformers_and_stay_text_in_the_report(text_model, sentences, tmp_path):
    rows = [(text, f"<b>{animal}") for text, animal in sentences(90)]
    pandas.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "train.csv", index=False)
    pandas.DataFrame([*rows[:5], ("<script>cat cat", "<b>dog")], columns=["text", "label"]).to_excel(
        tmp_path / "test.xlsx"
    )
    run = composer.finetune(text_model, tmp_path, tmp_path / "run", settings=SHORT)
    assert run.summary["score"] == pytest.approx(5 / 6)
    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;cat cat" in report and "<script>" not in report and "<b>dog" not in report
    texts = [text for text, _ in sentences(6, seed=1)]
    classify = transformers.pipeline(
        "text-classification", str(run.export("huggingface", tmp_path / "out")), device="cpu"
    )
    for ours, theirs in zip(run.predict(texts), classify(texts), strict=True):
        assert (ours["prediction"], ours["confidence"]) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-4))


def test_a_regression_predicts_in_the_labels_unit(text_model, sentences, tmp_path):
    prices = {"cat": 1000.5, "dog": 3000.5, "café": 9000.5}
    run = finetune_texts(text_model, tmp_path, [(text, prices[animal]) for text, animal in sentences(150)])
    assert run.summary["score_name"] == "R2" and run.summary["score"] > 0.9
    texts, animals = zip(*sentences(60, seed=1), strict=True)
    errors = [row["prediction"] - prices[animal] for row, animal in zip(run.predict(texts), animals, strict=True)]
    assert np.mean(np.square(errors)) < 0.15 * np.var(list(prices.values()))


def test_several_labels_are_predicted_as_a_list(text_model, sentences, tmp_path):
    tags = {"cat": "pet|small", "dog": "pet", "café": "small"}
    run = finetune_texts(text_model, tmp_path, [(text, tags[animal]) for text, animal in sentences(90)])
    assert [row["prediction"] for row in run.predict(["a of cat cat cat", "a of dog dog dog"])] == [
        ["pet", "small"],
        ["pet"],
    ]


def test_a_dry_run_plans_for_imbalance_and_writes_nothing(text_model, sentences, tmp_path, capsys):
    rows = [*sentences(100, ["cat"]), *sentences(10, ["dog"]), ("is not here", "")]
    assert finetune_texts(text_model, tmp_path, rows, dry_run=True) is None
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("binary", "Weigh rare classes up", "1 without a label: data.csv row 112"))
    assert not (tmp_path / "run").exists()


def test_an_interrupted_run_resumes_exactly_and_another_job_is_refused(text_model, sentences, tmp_path, monkeypatch):
    def crash(self, state, logger):
        if state.timestamp.epoch == 1 and state.timestamp.batch_in_epoch == 2:
            raise KeyboardInterrupt

    last = {"callbacks.TimeLimit": {"seconds": 600}, "trainer.save_best_metric": None}
    for name in ("unbroken", "broken"):
        (tmp_path / name).mkdir()
    finetune_texts(text_model, tmp_path / "unbroken", sentences(60), settings=last)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TimeLimit, "batch_end", crash)
        finetune_texts(text_model, tmp_path / "broken", sentences(60), settings=last)
    finetune_texts(text_model, tmp_path / "broken", sentences(60), settings=last)
    weights = [load_file(tmp_path / name / "run/model/model.safetensors") for name in ("unbroken", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(FileExistsError, match="another --output"):
        finetune_texts(text_model, tmp_path / "broken", sentences(60), settings=last, seed=1)


def test_a_larger_budget_trains_more(text_model, sentences, tmp_path, capsys):
    finetune_texts(text_model, tmp_path, sentences(60), budget=1e-4, dry_run=True)
    assert "only the head" in capsys.readouterr().out
    finetune_texts(text_model, tmp_path, sentences(60), budget="1h", dry_run=True)
    assert "every layer" in capsys.readouterr().out
    with pytest.raises(ValueError, match="such as 90s"):
        finetune_texts(text_model, tmp_path, sentences(60), budget="3ep")


def test_a_vision_transformer_at_another_size_loads_in_transformers(write_photos, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **sizes)).save_pretrained(
        tmp_path / "vit"
    )
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    photo, colour = next(iter(write_photos(tmp_path / "data", 6).items()))
    run = composer.finetune(tmp_path / "vit", tmp_path / "data", tmp_path / "run", size=16, settings=SHORT)
    theirs = transformers.pipeline("image-classification", str(tmp_path / "run/model"), device="cpu")(str(photo))[0]
    (ours,) = run.predict(photo)
    assert ours["prediction"] == theirs["label"] == colour and ours["confidence"] == pytest.approx(
        theirs["score"], abs=1e-4
    )
    assert run.summary["samples"] < 15  # its features were enough, so it made one step


@pytest.mark.parametrize("name", ["model-v1", "inputs-v1"])
def test_a_stored_run_predicts_as_it_did(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / name, tmp_path / name)
    (row,) = composer.load_run(folder).predict([Image.new("RGB", (40, 30), (95, 115, 95))])
    expected = json.loads((folder / "expected.json").read_text())
    assert (row["prediction"], row["confidence"]) == (
        expected["prediction"],
        pytest.approx(expected["confidence"], 1e-4),
    )


RECIPE = """
[trainer]
max_duration = "4ep"
device = "cpu"
progress_bar = false
[model."colour_model:build"]
[data.image_folder]
root = "data"
batch_size = 6
size = 8
holdout = 3
[optimizer.SGD]
lr = 0.5
[algorithms.EMA]
half_life = "2ba"
"""
MODEL = """
from torch import nn
from composer.models import ComposerClassifier

def build():
    return ComposerClassifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)))
"""


def test_a_run_of_composer_train_predicts_evaluates_and_exports(write_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "data", 6)
    (tmp_path / "colours.toml").write_text(RECIPE), (tmp_path / "colour_model.py").write_text(MODEL)
    assert command("train", "colours.toml", "--output", "run") == 0
    assert composer.load_run("run").evaluate() == pytest.approx(composer.load_run("run").summary["metrics"])
    shutil.rmtree("data")
    photos, run = write_photos(tmp_path / "new", 2), composer.load_run("run")
    assert [row["prediction"] for row in run.predict(list(photos))] == list(photos.values())
    assert run.evaluate("new")["Accuracy"] == 1
    assert torch.export.load(run.export("torch_export", "model.pt2")).module()(
        {"pixel_values": torch.rand(5, 3, 8, 8)}
    ).shape == (5, 3)
    with pytest.raises(ValueError, match="Its formats are onnx"):
        run.export("huggingface", "folder")
