from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from composer_core.advice import Advice
from composer_core.event import Event
from composer_core.loader import BatchLoader
from composer_recipes import build_trainer, load_recipe, resolve, run
from composer_recommend import _plan
from composer_tune import _jobs, tune
from composer_tune._study import Study
from composer_tune._validation import carve, with_validation

HERE = {"isolate": False, "output": "out", "seeds": 2, "target": 0.9}


def _study(folder="out"):
    return Study.read(Path(folder, "study.json"))


def test_a_third_partys_method_joins_the_search_and_the_winner_trains(recipe):
    result = tune(recipe, trials=24, **HERE)
    best, study = load_recipe(result.recipe), _study()
    assert result.improved and "Shortcut" in best.tables["algorithms"]
    assert run(best, progress_bar=False).score >= 0.9

    tried = [set(point["algorithms"]) for point in study.points.values()]
    assert set.union(*tried) == {"Shortcut", "Rival", "Faulty"}
    assert not any({"Shortcut", "Rival"} <= methods for methods in tried)
    assert {one.reason for one in study.runs if one.status == "failed"} == {"RuntimeError: <b>no good</b>"}
    assert "<b>no good" not in Path("out/report.html").read_text(encoding="utf-8")

    seeds = {stage: {one.seed for one in study.runs if one.stage == stage} for stage in ("search", "compare")}
    assert len(seeds["compare"]) == 2 and not seeds["search"] & seeds["compare"]


def test_the_search_begins_with_the_plan_and_its_parts_and_tries_other_rates_and_batch_sizes(
    recipe, parts, monkeypatch
):
    advice = [Advice("", {"algorithms.Shortcut": {"share": 0.3}}, 0.5), Advice("", {"algorithms.Idle": {}})]
    monkeypatch.setattr(_plan, "ask_rules", lambda situation: list(advice))
    tune(recipe.override({"trainer.max_duration": "12ba"}), trials=24, **HERE)
    tried = list(_study().recipes.values())[1:]
    assert [(*one["optimizer"], *one["algorithms"]) for one in tried[:4]] == [
        ("AdamW", "Shortcut", "Idle"),
        ("AdamW",),
        ("SGD", "Shortcut"),
        ("SGD", "Idle"),
    ]
    assert tried[0]["algorithms"]["Shortcut"] == {"share": 0.3}
    rates = {table["lr"] for one in tried for table in one["optimizer"].values()}
    assert any({rate / 2, 2 * rate} <= rates for rate in rates), rates
    assert 32 in {one["data"]["acme_parts:blobs"].get("train", {}).get("batch_size") for one in tried}


def test_it_says_so_when_nothing_beats_the_start_and_the_search_never_builds_the_test_split(recipe, parts):
    parts.Shortcut.search_space = parts.Rival.search_space = parts.Faulty.search_space = None
    one_step = recipe.override({"trainer.max_duration": "1ba", "optimizer.lr": 5})
    result = tune(one_step, trials=3, **HERE)
    assert not result.improved and result.message.startswith("Nothing beats the starting recipe")
    assert load_recipe(result.recipe) == resolve(one_step)
    assert parts.loaded.count("test") == 1  # the check that the recipe can be confirmed at all


def test_a_method_that_scores_badly_until_its_run_ends_is_not_pruned(recipe, parts):
    saves_time = parts.Shortcut.apply

    def apply(self, event, state, logger):
        if event == "init":
            saves_time(self, event, state, logger)
        elif state.elapsed("dur") < 1:
            state.outputs = -state.outputs

    parts.Shortcut.events, parts.Shortcut.apply = (Event.INIT, Event.EVAL_AFTER_FORWARD), apply
    assert tune(recipe, trials=2, **HERE).improved


def test_an_interrupted_search_ends_as_an_unbroken_one_without_repeating_a_run(recipe, monkeypatch):
    tune(recipe, trials=5, **HERE | {"output": "unbroken"})
    train, calls = _jobs.train, []

    def interrupted_once(**job):
        calls.append(job)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return train(**job)

    monkeypatch.setattr(_jobs, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tune(recipe, trials=5, **HERE)
    tune(recipe, trials=5, **HERE)
    assert _study().points == _study("unbroken").points
    assert len(calls) == len(_study("unbroken").runs) + 1


def test_a_budget_too_short_for_a_search_says_so(recipe):
    result = tune(recipe, budget="0.5s", **HERE)
    assert (result.improved, result.trials) == (False, 0)
    assert "budget ran out" in result.message


@pytest.mark.parametrize(
    ("limit", "reason", "seconds"), [({"most_seconds": 6}, "too slow", 3), ({"least_score": 2}, "far behind", 6)]
)
def test_a_hopeless_run_is_pruned_early(recipe, limit, reason, seconds):
    portable = {"tables": recipe.tables, "source": "tiny", "factory_folder": None}
    outcome = _jobs.train(portable, 0, None, 600, metric="MulticlassAccuracy", evaluations=2, **limit)
    assert (outcome["status"], outcome["seconds"]) == ("pruned", seconds)
    assert outcome["reason"].startswith(reason)


class _Numbers(BatchLoader):
    def load(self, indices, epoch, generator):
        return indices


@pytest.mark.parametrize("loader", [_Numbers(50, 8, shuffle=True), DataLoader(torch.arange(50), 8, shuffle=True)])
def test_the_carved_splits_share_no_sample_and_lose_none(parts, loader):
    parts.numbers = lambda split: loader
    kept, held = (torch.cat(list(carve(split, "acme_parts:numbers", {}, 0.2).dataloader)) for split in ("train", "val"))
    assert len(held) == 10
    assert sorted([*kept.tolist(), *held.tolist()]) == list(range(50))


def test_a_builders_own_holdout_is_used(recipe, parts):
    parts.own = lambda split, holdout=0: None
    held = with_validation(recipe.override({"data": {"acme_parts:own": {}}}), 0.3)
    assert held.tables["data"] == {"acme_parts:own": {"holdout": 0.3, "eval_split": "val"}}


def _numbers_from(split, first=0, holdout=0):
    """As for a set with no test labels, any split but the training one is the holdout."""
    cut = first + 50 - round(50 * holdout)
    return DataLoader(torch.arange(first, cut) if split == "train" else torch.arange(cut, first + 50), 8)


def _searched_on(recipe, table):
    state = build_trainer(with_validation(resolve(recipe.override({"data": {"acme_parts:own": table}})), 0.2)).state
    loaders = state.train_dataloader, state.evaluators[0].dataloader
    return [torch.cat(list(getattr(loader, "dataloader", loader))).tolist() for loader in loaders]


@pytest.mark.parametrize(
    ("table", "trained_on"),
    [
        ({"test": {"first": 100}}, range(50)),
        ({"train": {"first": 100, "split": "train"}, "test": {"split": "train"}}, range(100, 150)),
        ({"train": {"holdout": 0.1}}, range(45)),
        ({"holdout": 0.4}, range(30)),
        ({"holdout": 0.4, "eval_split": "val"}, range(30)),
        ({"holdout": 0.4, "train": {"split": "extra"}}, range(30, 50)),
    ],
)
def test_the_search_divides_exactly_what_the_recipe_trains_on(recipe, parts, table, trained_on):
    parts.own = _numbers_from
    kept, held = _searched_on(recipe, table)
    assert len(held) == len(trained_on) // 5 and sorted(kept + held) == list(trained_on)


def test_what_a_builder_holds_out_by_default_is_left_for_the_confirmation(recipe, parts):
    parts.own = lambda split, holdout=0.4: _numbers_from(split, holdout=holdout)
    kept, held = _searched_on(recipe, {})
    assert sorted(kept + held) == list(range(30))


class _Divisible(list):
    def hold_out(self, share):
        return self[round(share * len(self)) :], self[: round(share * len(self))]


@pytest.mark.parametrize("loader", [_Divisible(torch.arange(10)[:, None]), DataLoader(_Divisible(range(10)))])
def test_a_loader_or_dataset_that_can_divide_itself_does(recipe, parts, loader):
    parts.own = lambda split: loader
    assert _searched_on(recipe, {}) == [list(range(2, 10)), [0, 1]]


def test_data_that_cannot_be_split_is_refused_with_the_cure(recipe):
    with pytest.raises(ValueError, match="give the builder an argument `holdout`"):
        tune(recipe.override({"data.stream": True}), **HERE)
