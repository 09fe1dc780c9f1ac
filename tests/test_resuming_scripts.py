"""Scripts that do more than one fit with one saver, run again after a crash."""

import contextlib
import copy
import itertools
import json
import random

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from composer import Callback
from composer.algorithms import EMA
from composer.callbacks import BackgroundSaving, CheckpointSaver
from composer.loggers import FileLogger, InMemoryLogger
from composer.models import ComposerClassifier
from composer_core.checkpoint import read_checkpoint
from composer_core.testing import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")


@pytest.fixture
def check_resumes(tiny, tmp_path):
    """A function that crashes ``script(build)`` at some batches, reruns it, and compares it with an unbroken run."""

    def run(script, folder, crash_at=-1):
        def build(*callbacks, protocol="", **arguments):
            options = {"save_folder": f"{protocol}{folder}", "save_interval": "2ba", "autoresume": True, **arguments}
            return tiny.trainer(callbacks=[*callbacks, tiny.At("batch_start", crash_at)], **options)

        return script(build)

    def check(script, *batches):
        unbroken = run(script, tmp_path / "unbroken")
        for batch in batches:
            with pytest.raises(tiny.Crash):
                run(script, tmp_path / str(batch), batch)
            for _ in ("resumed", "finished"):
                tiny.assert_identical(run(script, tmp_path / str(batch)), unbroken)

    return check


def cut_the_rate(state):
    state.optimizers[0].param_groups[0]["lr"] *= 0.1


def clear_the_head(state):
    torch.nn.init.zeros_(state.model.layers[-1].weight)


def clear_the_moments(state):
    for moments in state.optimizers[0].state.values():
        moments["exp_avg"].zero_()


def thaw_the_body(state):
    state.optimizers[0].add_param_group({"params": state.model.layers[0].parameters(), "lr": 0.01})


@pytest.mark.parametrize("between", [cut_the_rate, clear_the_head, clear_the_moments, thaw_the_body])
def test_code_between_two_fits_takes_effect_once(check_resumes, between):
    def script(build):
        run = build(max_duration="1ep", optimizers=lambda model: torch.optim.AdamW(model.layers[-1].parameters()))
        run.fit()
        between(run.state)
        run.fit(duration="1ep")
        return run

    check_resumes(script, 3, 5, 7)


def halve_the_head(state, initial):
    state.model.layers[-1].weight.data *= 0.5


def replace_the_optimizer(state, initial):
    state.optimizers = torch.optim.SGD(state.model.parameters(), lr=0.1, momentum=0.9)


def load_the_same_weights(state, initial):
    state.model.load_state_dict(initial)


@pytest.mark.parametrize("before", [halve_the_head, replace_the_optimizer, load_the_same_weights])
def test_code_before_the_first_fit_takes_effect_once(tiny, check_resumes, before):
    def script(build):
        model = tiny.Net()
        initial, run = copy.deepcopy(model.state_dict()), build(model=model, max_duration="1ep")
        before(run.state, initial)
        run.fit()
        return run

    check_resumes(script, 3)


def test_a_change_to_the_weights_that_only_the_resumed_script_makes_takes_effect(tiny, tmp_path):
    tiny.fit(save_folder=tmp_path, autoresume=True, max_duration="2ba")
    run = tiny.trainer(save_folder=tmp_path, autoresume=True, max_duration="2ba")
    clear_the_head(run.state)
    run.fit()
    assert not run.state.model.layers[-1].weight.any()


def three_stages(build, *callbacks, **arguments):
    """Train the head, then everything on the model's own labels, and then a new head."""
    only_the_head = {"optimizers": lambda model: torch.optim.AdamW(model.layers[-1].parameters(), lr=0.05)}
    run = build(*callbacks, save_num_checkpoints_to_keep=1, **only_the_head, **arguments)
    layers, optimizer = run.state.model.layers, run.state.optimizers[0]
    layers[0].requires_grad_(False)
    run.fit(duration="4ba")
    inputs = torch.randn(12, 4)
    labels = layers(inputs).detach().argmax(1)
    optimizer.add_param_group({"params": layers[0].requires_grad_().parameters(), "lr": 0.01})
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run.fit(
        train_dataloader=DataLoader(TensorDataset(inputs, labels), 4, shuffle=True), duration="6ba", schedulers=decay
    )
    torch.nn.init.normal_(layers[-1].weight, std=float(layers[0].weight.detach().std()))
    cut_the_rate(run.state)
    run.fit(duration="5ba")
    return run


class DrawsAtTheEnd(Callback):
    def fit_end(self, state, logger):
        state.model.layers[-1].bias.data += torch.rand(3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("callback", "arguments"),
    [
        (Callback, dict),
        (BackgroundSaving, dict),
        (BackgroundSaving, lambda: {"protocol": "file://"}),
        (Callback, lambda: {"save_filename": "only.pt", "save_latest_filename": None}),
        (Callback, lambda: {"algorithms": EMA(smoothing=0.1, half_life=None), "save_interval": "3ba"}),
    ],
    ids=["plain", "background", "background_at_a_url", "one_name", "average"],
)
def test_the_code_between_three_fits_sees_what_it_saw_the_first_time(check_resumes, callback, arguments):
    check_resumes(lambda build: three_stages(build, callback(), **arguments()), 7, 13)


def test_what_a_callback_does_after_a_fits_last_checkpoint_is_there_for_the_code_after_it(check_resumes):
    def script(build):
        run = build(DrawsAtTheEnd(), save_num_checkpoints_to_keep=1)
        run.fit(duration="4ba")
        inputs = torch.randn(8, 4) + run.state.model.layers[-1].bias.detach().sum()
        run.fit(train_dataloader=[(inputs, torch.arange(8) % 3)], duration="4ba")
        return run

    check_resumes(script, 5, 7)


def test_a_layer_that_is_added_between_two_fits_resumes(check_resumes):
    def script(build):
        run = build()
        run.fit(duration="4ba")
        run.state.optimizers[0].add_param_group(
            {"params": run.state.model.layers.append(torch.nn.Linear(3, 5))[-1].parameters()}
        )
        run.fit(duration="5ba")
        return run

    with pytest.warns(UserWarning, match="holds the first fit's weights"):
        check_resumes(script, 5, 7)


def test_three_fits_resume_on_two_ranks(tiny, tmp_path):
    def job():
        def run(folder, crash_at=-1):
            def build(**arguments):
                saving = {"save_folder": tmp_path / folder, "save_interval": "2ba", "autoresume": True}
                return tiny.trainer(callbacks=tiny.At("batch_start", crash_at), **saving, **arguments)

            return three_stages(build)

        with pytest.raises(tiny.Crash):
            run("broken", 13)
        tiny.assert_identical(run("broken"), run("unbroken"))

    on_ranks(job)


def test_a_checkpoint_saved_between_two_fits_is_the_same_when_the_script_is_run_again(tiny, tmp_path):
    def script():
        run = tiny.trainer(save_folder=tmp_path / "run", autoresume=True, max_duration="3ba")
        run.fit()
        saved = read_checkpoint(run.save_checkpoint(tmp_path / "between.pt"))
        run.fit(duration="4ba", train_dataloader=DataLoader(tiny.Samples(8), 2))
        state = saved["state"]
        tensors = state["model"], state["optimizers"]["AdamW"]["state"], saved["rng"][0]["torch"]
        return tensors, [state[key] for key in ("timestamp", "dataset_state", "schedulers", "fits")]

    first, again = script(), script()
    torch.testing.assert_close(again[0], first[0], rtol=0, atol=0)
    assert again[1] == first[1]


def test_the_code_after_a_finished_fit_sees_its_scheduler_and_logs_nothing_twice(tiny, tmp_path):
    def script(folder, crash_at=-1):
        memory, log = InMemoryLogger(), tmp_path / folder / "log.jsonl"
        run = tiny.trainer(
            make_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
            loggers=[memory, FileLogger(log)],
            callbacks=tiny.At("batch_start", crash_at),
            run_name="run",
            save_folder=tmp_path / folder,
            save_interval="1ba",
            autoresume=True,
        )
        with contextlib.closing(run):
            run.fit(duration="1ep")
            assert run.state.schedulers[0].get_last_lr() == [0.025]
            run.logger.log_metrics({"between": 1})
            run.save_checkpoint(tmp_path / "between.pt")
            run.fit(duration="1ep")
        records = [(one["step"], one["data"]) for one in map(json.loads, log.read_text().splitlines())]
        return records, [(int(when.batch), value) for when, value in memory.data["between"]]

    with pytest.raises(tiny.Crash):
        script("broken", 8)
    assert script("broken") == script("unbroken")


def test_a_fit_that_cannot_be_given_back_as_it_was_says_so(tiny, tmp_path):
    def script(first):
        run = tiny.trainer(save_folder=tmp_path, autoresume=True)
        run.fit(duration=first)
        run.fit(duration="4ba")

    script("2ba")
    with pytest.warns(UserWarning, match="Fit 1 was trained to 2ba.*3ba has no effect"):
        script("3ba")
    (tmp_path / "ep0-ba2-rank0.pt").unlink()
    with pytest.warns(UserWarning, match="end of fit 1 is gone"):
        script("2ba")


@pytest.mark.parametrize(("autoresume", "files"), [(False, 1), (True, 12)])
def test_only_autoresume_keeps_the_end_of_each_fit_and_it_warns_of_many(tiny, tmp_path, recwarn, autoresume, files):
    run = tiny.trainer(save_folder=tmp_path, autoresume=autoresume, save_num_checkpoints_to_keep=1)
    for _ in range(12):
        run.fit(duration="1ba")
    assert len(list(tmp_path.glob("e*.pt"))) == files
    assert sum("10 earlier fits" in str(one.message) for one in recwarn) == autoresume


@pytest.mark.parametrize("second", ["duration", "train_dataloader"])
def test_a_fit_that_follows_a_stopped_one_resumes_as_itself(tiny, check_resumes, second):
    def script(build):
        run = build(tiny.At("batch_end", 4, lambda state: state.stop_training()))
        run.fit()
        run.fit(**{second: "1ep" if second == "duration" else DataLoader(tiny.Samples(12), 2)})
        return run

    check_resumes(script, 3, 7)


def test_a_script_that_fits_again_for_as_long_as_it_was_stopped_gets_to_the_end(tiny, check_resumes):
    def script(build):
        run = build(tiny.At("batch_end", 4, lambda state: state.stop_training()))
        run.fit()
        while run.state.stop_requested:
            run.fit()
        return run

    check_resumes(script, 3, 5, 7)


class ShufflesInPlace:
    def __init__(self):
        self.order = list(range(20))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 20


@pytest.mark.parametrize("first", ["1ep", "7ba"])
def test_a_sampler_with_a_memory_resumes_though_its_loader_is_given_again(tiny, check_resumes, first):
    def script(build):
        loader = DataLoader(tiny.Samples(), 4, sampler=ShufflesInPlace())
        run = build(train_dataloader=loader, max_duration=first)
        run.fit()
        run.fit(train_dataloader=loader, duration="9ba")
        return run

    check_resumes(script, 9, 13)


def test_a_sampler_with_a_memory_resumes_after_the_clock_was_reset(tiny, check_resumes):
    def script(build):
        run = build(train_dataloader=DataLoader(tiny.Samples(), 4, sampler=ShufflesInPlace()))
        run.fit()
        run.fit(duration="3ep", reset_time=True)
        return run

    check_resumes(script, 13)


def test_an_endless_sampler_is_not_asked_for_the_epochs_before_it_came(tiny, check_resumes):
    def script(build):
        run = build(max_duration="1ep")
        run.fit()
        run.fit(train_dataloader=DataLoader(tiny.Samples(), 4, sampler=itertools.cycle(range(20))), duration="4ba")
        return run

    check_resumes(script, 7)


def test_a_prediction_during_a_fit_draws_the_same_after_a_resume(tiny, check_resumes):
    def script(build):
        class Steer(Callback):
            def batch_end(self, state, logger):
                (outputs,) = run.predict(DataLoader(tiny.Samples(4, noisy=True), 4))
                state.optimizers[0].param_groups[0]["lr"] = 0.05 * outputs.mean().sigmoid().item()

        run = build(Steer())
        run.fit()
        return run

    check_resumes(script, 5)


def test_a_fits_last_evaluation_has_its_consequences_once(tiny, check_resumes):
    class HalveRate(Callback):
        def eval_batch_start(self, state, logger):
            state.batch_set_item(0, state.batch[0].float())

        def eval_end(self, state, logger):
            state.optimizers[0].param_groups[0]["lr"] /= 2

    def script(build):
        model, held_out = ComposerClassifier(tiny.Net().layers), DataLoader(tiny.Samples(dtype=torch.float64), 20)
        run = build(HalveRate(), model=model, eval_dataloader=held_out, max_duration="1ep", save_interval="1ep")
        run.fit()
        run.fit(duration="1ep")
        assert run.state.eval_metrics["eval"]["CrossEntropy"].compute() == run.state.eval_metric_values["CrossEntropy"]
        return run

    check_resumes(script, 7)


@pytest.mark.parametrize("intervals", [("2ba", "1ep"), ("1ep", "2ba"), ("2ba", "2ep")])
def test_the_furthest_checkpoint_of_several_savers_is_taken_and_each_prunes_its_own(tiny, tmp_path, intervals):
    def build(*callbacks):
        other = CheckpointSaver(tmp_path / "other", save_interval=intervals[1], num_checkpoints_to_keep=1)
        options = {"save_folder": tmp_path / "own", "save_interval": intervals[0], "save_num_checkpoints_to_keep": 1}
        return tiny.trainer(callbacks=[other, *callbacks], autoresume=True, **options)

    with pytest.raises(tiny.Crash):
        build(tiny.At("batch_start", 9)).fit()
    resumed = build()
    assert resumed.state.timestamp.batch == 8
    resumed.fit()
    assert [path.name.split("-")[1] for path in tmp_path.glob("*/ep*")] == ["ba10", "ba10"]


def test_a_saver_with_nothing_good_gives_way_to_one_that_leaves_things_out(tiny, tmp_path, recwarn):
    def build(**arguments):
        partial = CheckpointSaver(tmp_path / "partial", save_interval="2ba", ignore_keys=["state/integrations"])
        return tiny.trainer(callbacks=partial, save_folder=tmp_path / "whole", autoresume=True, **arguments)

    build(max_duration="4ba").fit()
    (tmp_path / "whole" / "ep0-ba4-rank0.pt").write_bytes(b"")
    assert build().state.timestamp.batch == 4 and "whole is damaged" in str(recwarn.pop().message)


def test_a_replaced_runs_checkpoints_are_the_last_resort_and_the_first_to_go(tiny, tmp_path):
    def run(crash_at, **arguments):
        built = tiny.trainer(save_folder=tmp_path, callbacks=tiny.At("batch_start", crash_at), **arguments)
        start = (built.state.seed, int(built.state.timestamp.batch))
        with contextlib.suppress(tiny.Crash):
            built.fit()
        return start

    run(-1, seed=1)
    run(5, seed=2, save_interval="2ba", save_overwrite=True)
    (tmp_path / "ep0-ba4-rank0.pt").write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged"):
        assert run(5, seed=2, save_interval="2ba", save_num_checkpoints_to_keep=2, autoresume=True) == (2, 2)
    assert sorted(path.name for path in tmp_path.glob("ep*.pt")) == ["ep0-ba2-rank0.pt", "ep0-ba4-rank0.pt"]


def keeping_the_best(tiny, folder, **arguments):
    model, data = ComposerClassifier(tiny.Net(dropout=0).layers), DataLoader(tiny.Samples(), 20)
    options = {"train_dataloader": data, "eval_dataloader": data, "save_best_metric": "CrossEntropy", **arguments}
    return tiny.trainer(model, save_folder=folder, **options)


def batch_of_the_best(folder):
    return read_checkpoint(folder / "best-rank0.pt")["state"]["timestamp"]["batch"]


def test_a_score_on_other_data_does_not_compete_for_the_best_checkpoint(tiny, tmp_path):
    run, inputs = keeping_the_best(tiny, tmp_path), 100 * tiny.Samples().inputs
    run.fit()
    run.eval([(inputs, run.predict([inputs])[0].argmax(1))])
    easy = run.state.eval_metric_values["CrossEntropy"]
    run.fit(duration="2ep")
    assert easy < run.state.eval_metric_values["CrossEntropy"] and batch_of_the_best(tmp_path) == 4


def test_a_run_continued_in_another_folder_has_a_best_checkpoint_of_its_own(tiny, tmp_path):
    keeping_the_best(tiny, tmp_path / "first").fit()
    samples = tiny.Samples()
    harder = [(samples.inputs, (samples.labels + 1) % 3)]
    start = tmp_path / "first" / "latest-rank0.pt"
    keeping_the_best(tiny, tmp_path / "second", load_path=start, eval_dataloader=harder, max_duration="3ep").fit()
    assert batch_of_the_best(tmp_path / "second") == 3
