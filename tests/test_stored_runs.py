"""Output folders of the first release, cut back to batch 5 of 8. They hold each format that a resumed run reads."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from composer.loggers import InMemoryLogger
from composer.models import write_huggingface_pretrained_from_composer_checkpoint
from composer_recipes import build_trainer, load_recipe

RUNS = Path(__file__).parent / "fixtures/runs-v1"
FOLDERS = RUNS.with_name("run-folders")
LOSS = "loss/train/total"


def logged_losses():
    records = map(json.loads, Path("log.jsonl").read_text().splitlines())
    return {record["step"]: record["data"][LOSS] for record in records if LOSS in record["data"]}


@pytest.mark.parametrize("name", ["images", "text"])
def test_a_stored_run_ends_as_it_did_when_it_was_stored(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUNS / name, tmp_path / name))
    monkeypatch.setattr(sys, "path", list(sys.path))
    losses, scores = logged_losses(), json.loads(Path("summary.json").read_text())["metrics"]

    trainer = build_trainer(load_recipe("recipe.toml"), save_folder="checkpoints")
    assert trainer.state.timestamp.batch == 5
    trainer.fit()
    trainer.close()

    (memory,) = (one for one in trainer.state.callbacks if isinstance(one, InMemoryLogger))
    assert logged_losses() == pytest.approx(losses, rel=1e-4)
    assert list(memory.get_timeseries(LOSS)[LOSS]) == pytest.approx(list(losses.values()), rel=1e-4)
    assert {key: float(trainer.state.eval_scores["eval"][key]) for key in scores} == pytest.approx(scores, 1e-4)


def test_a_stored_language_model_still_exports_with_its_tokenizer(tmp_path):
    write_huggingface_pretrained_from_composer_checkpoint(RUNS / "text/checkpoints/ep0-ba5-rank0.pt", tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.n_embd == 4
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("Line number")["input_ids"] == [2, 3]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["no-manifest", "manifest-v1"])
def test_a_stored_folder_of_two_fits_resumes_through_both(name, tmp_path):
    train = runpy.run_path(str(FOLDERS / "script.py"))["train"]
    folder = shutil.copytree(FOLDERS / name, tmp_path / name)
    resumed = train(folder, crash_at=5)  # it would crash if it trained that batch again
    torch.testing.assert_close(resumed, train(tmp_path / "unbroken"))
    manifest = json.loads((folder / ".run-manifest.json").read_text())
    assert [one["clock"]["batch"] for one in manifest["checkpoints"]] == [3, 6, 9, 12]
