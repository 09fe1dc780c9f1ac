"""The schedulers of torch, transformers and timm, cuts by callbacks, and layer-wise decay."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from composer import Callback
from composer.optim import ConstantWithWarmupScheduler, CosineAnnealingScheduler


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def before_forward(self, state, logger):
        self.seen.append([float(group["lr"]) for group in state.optimizers[0].param_groups])

    @property
    def first(self):
        return [rates[0] for rates in self.seen]


class CutOnPlateau(Callback):
    def __init__(self, optimizer):
        self.plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.1, patience=0, min_lr=1e-4)

    def eval_end(self, state, logger):
        self.plateau.step(1.0)

    def state_dict(self):
        return self.plateau.state_dict()

    def load_state_dict(self, state):
        self.plateau.load_state_dict(state)


def with_plateau(tiny, schedule, lr=0.1, **options):
    model, rates = tiny.Net(), Rates()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    options |= {"callbacks": [CutOnPlateau(optimizer), rates], "eval_dataloader": DataLoader(tiny.Samples(), 20)}
    return tiny.fit(model, optimizers=optimizer, schedulers=schedule, max_duration="4ep", **options), rates.first


@pytest.mark.parametrize("tensor", [False, True])
def test_a_plateau_cut_lasts_beside_a_warm_up(tiny, tensor):
    _, rates = with_plateau(tiny, ConstantWithWarmupScheduler("2ba"), torch.tensor(0.1) if tensor else 0.1)
    assert rates == pytest.approx([0, 0.05] + [0.1] * 8 + [0.01] * 5 + [0.001] * 5)


def test_plateau_cuts_resume_exactly(tiny, tmp_path):
    unbroken, _ = with_plateau(tiny, CosineAnnealingScheduler(), save_folder=tmp_path / "ba", save_interval="5ba")
    by_epoch, _ = with_plateau(tiny, CosineAnnealingScheduler(), save_folder=tmp_path / "ep")
    for checkpoint in [*unbroken.saved_checkpoints[1:3], *by_epoch.saved_checkpoints[1:3]]:
        tiny.assert_identical(with_plateau(tiny, CosineAnnealingScheduler(), load_path=checkpoint)[0], unbroken)


def scale(factor):
    def action(state):
        state.optimizers[0].param_groups[0]["lr"] *= factor

    return action


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"batch_start": 0.5}, [2, 1, 2]),
        ({"batch_start": 2, "after_train_batch": 0.5}, [2, 4, 2]),
        ({"batch_end": 0.5}, [2, 1, 1]),
    ],
)
def test_only_a_change_between_batches_lasts(tiny, changes, expected):
    rates, callbacks = Rates(), [tiny.At(event, 1, scale(factor)) for event, factor in changes.items()]
    tiny.fit(schedulers=lambda state: 40, callbacks=[*callbacks, rates], max_duration="3ba")
    assert rates.first == pytest.approx(expected)


def test_a_raised_rate_that_the_schedule_overwrites_is_reported(tiny):
    with pytest.warns(UserWarning, match="initial_lr"):
        tiny.fit(schedulers=lambda state: 1, callbacks=tiny.At("batch_end", 1, scale(2)), max_duration="2ba")


def test_a_cut_that_a_torch_scheduler_undoes_is_reported(tiny, recwarn):
    options = {"callbacks": tiny.At("batch_checkpoint", 2, scale(0.5)), "step_schedulers_every_batch": True}
    tiny.fit(make_scheduler=lambda one: lr_scheduler.ExponentialLR(one, 0.9), **options)
    assert not [one for one in recwarn if "overwritten" in str(one.message)]
    with pytest.warns(UserWarning, match="overwritten a cut"):
        tiny.fit(make_scheduler=lambda one: lr_scheduler.LambdaLR(one, lambda step: 1), **options)


def from_transformers(name):
    def make(optimizer):
        from transformers import get_scheduler

        return get_scheduler(name, optimizer, num_warmup_steps=3, num_training_steps=10)

    return make


IN_BATCHES = {
    "one cycle": lambda one: lr_scheduler.OneCycleLR(one, 0.1, epochs=2, steps_per_epoch=5),
    "cyclic": lambda one: lr_scheduler.CyclicLR(one, 0.01, 0.1),
    "cosine": lambda one: lr_scheduler.CosineAnnealingLR(one, 10),
    "sequence": lambda one: lr_scheduler.SequentialLR(
        one, [lr_scheduler.LinearLR(one, total_iters=2), lr_scheduler.CosineAnnealingLR(one, 8)], [2]
    ),
    **{name: from_transformers(name) for name in ("linear", "constant_with_warmup", "inverse_sqrt")},
}


def plain_rates(optimizer, step, count=10):
    rates = []
    for done in range(1, count + 1):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        step(done)
    return torch.tensor(rates)


@pytest.mark.parametrize("name", IN_BATCHES)
def test_a_scheduler_sized_in_batches_warns_until_it_is_stepped_by_them(tiny, name, recwarn):
    optimizer, rates = torch.optim.AdamW(tiny.Net().parameters(), lr=0.05), Rates()
    scheduler = IN_BATCHES[name](optimizer)
    tiny.fit(make_scheduler=IN_BATCHES[name], step_schedulers_every_batch=True, callbacks=rates)
    torch.testing.assert_close(torch.tensor(rates.seen), plain_rates(optimizer, lambda _: scheduler.step()))
    tiny.fit(make_scheduler=IN_BATCHES[name], step_schedulers_every_batch=False)
    assert not [one for one in recwarn if type(scheduler).__name__ in str(one.message)]
    with pytest.warns(UserWarning, match="step_schedulers_every_batch=True"):
        tiny.fit(make_scheduler=IN_BATCHES[name])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("size", [2, 30])
def test_a_scheduler_sized_in_epochs_does_not_warn(tiny, size):
    rates = Rates()
    tiny.fit(make_scheduler=lambda one: lr_scheduler.StepLR(one, size), callbacks=rates)
    assert rates.first == [0.05] * 10


def test_a_cycle_that_is_shorter_than_the_run_is_reported_before_it_fails(tiny):
    with pytest.warns(UserWarning, match="fails after its 4 steps"), pytest.raises(ValueError, match="Tried to step"):
        tiny.fit(make_scheduler=lambda one: lr_scheduler.OneCycleLR(one, 0.1, 4), step_schedulers_every_batch=True)


def decayed(model, rates=(0.1, 0.1)):
    first, last = model.layers[0].parameters(), model.layers[-1].parameters()
    groups = [{"params": first, "lr_scale": 0.25, "lr": rates[0]}, {"params": last, "lr_scale": 1.0, "lr": rates[1]}]
    return torch.optim.AdamW(groups)


def timm_cosine(optimizer, in_epochs):
    from timm.scheduler import CosineLRScheduler

    return CosineLRScheduler(optimizer, 10, warmup_t=2, warmup_lr_init=0.01, t_in_epochs=in_epochs)


@pytest.mark.parametrize("in_epochs", [False, True])
def test_a_timm_scheduler_gives_a_plain_loops_rates_and_resumes(tiny, tmp_path, in_epochs):
    optimizer, rates = decayed(tiny.Net()), Rates()
    scheduler = timm_cosine(optimizer, in_epochs)
    expected = plain_rates(optimizer, lambda done: (scheduler.step_update(done), scheduler.step(done // 5)))
    options = {"optimizers": decayed, "make_scheduler": lambda one: timm_cosine(one, in_epochs)}
    unbroken = tiny.fit(callbacks=rates, save_folder=tmp_path, save_interval="3ba", **options)
    torch.testing.assert_close(torch.tensor(rates.seen), expected)
    tiny.assert_identical(tiny.fit(load_path=unbroken.saved_checkpoints[0], **options), unbroken)
    with pytest.raises(ValueError, match="t_in_epochs"):
        tiny.fit(step_schedulers_every_batch=in_epochs, **options)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler")
def test_schedulers_that_need_a_metric_are_refused(tiny):
    from timm.scheduler import PlateauLRScheduler
    from transformers.optimization import get_reduce_on_plateau_schedule

    for make in (PlateauLRScheduler, get_reduce_on_plateau_schedule):
        with pytest.raises(ValueError, match="eval_end"):
            tiny.trainer(make_scheduler=make)


def test_a_schedule_for_an_optimizer_without_a_rate_is_refused(tiny):
    from transformers import Adafactor

    with pytest.raises(ValueError, match="Give it lr="):
        tiny.trainer(optimizers=lambda model: Adafactor(model.parameters()), schedulers=CosineAnnealingScheduler())


SCHEDULES = {
    "none": lambda one: None,
    "schedule": lambda one: CosineAnnealingScheduler(),
    "from the last rate": lambda one: lr_scheduler.ExponentialLR(one, 0.9),
    "from the base": from_transformers("linear"),
    "one cycle": IN_BATCHES["one cycle"],
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_lr_scale_multiplies_a_groups_rate_once_whatever_the_scheduler(tiny, tmp_path, name):
    options = {"make_scheduler": SCHEDULES[name], "step_schedulers_every_batch": True}
    rates, unscaled = Rates(), Rates()
    tiny.fit(optimizers=lambda model: torch.optim.AdamW(model.parameters(), 0.1), callbacks=unscaled, **options)
    unbroken = tiny.fit(optimizers=decayed, callbacks=rates, save_folder=tmp_path, save_interval="3ba", **options)
    torch.testing.assert_close(torch.tensor(rates.seen), torch.tensor(unscaled.seen) * torch.tensor([0.25, 1]))
    tiny.assert_identical(tiny.fit(optimizers=decayed, load_path=unbroken.saved_checkpoints[1], **options), unbroken)


@pytest.mark.parametrize("schedule", [None, lambda state: 1])
def test_rates_that_include_their_lr_scale_are_left_alone(tiny, schedule):
    rates = Rates()
    tiny.fit(optimizers=lambda model: decayed(model, (0.025, 0.1)), schedulers=schedule, callbacks=rates)
    assert rates.seen == [[0.025, 0.1]] * 10


class ScaleLayers(Callback):
    def __init__(self, event, key="lr_scale"):
        self.event, self.key = event, key

    def run_event(self, event, state, logger):
        for group in state.optimizers[0].param_groups if event.value == self.event else ():
            group["lr"] *= group[self.key]


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("schedule", "batch_start"),
        ("schedule", "after_train_batch"),
        ("from the base", "batch_start"),
        ("from the last rate", "fit_start"),
        ("none", "fit_start"),
    ],
)
def test_a_callback_that_applies_lr_scale_works_as_if_the_trainer_did_not_know_it(tiny, name, event):
    def under_another_name(model):
        optimizer = decayed(model)
        for group in optimizer.param_groups:
            group["decay"] = group.pop("lr_scale")
        return optimizer

    options = {"make_scheduler": SCHEDULES[name], "step_schedulers_every_batch": True}
    expected = tiny.fit(optimizers=under_another_name, callbacks=ScaleLayers(event, "decay"), **options)
    with pytest.warns(UserWarning, match="leaves that to it"):
        actual = tiny.fit(optimizers=decayed, callbacks=ScaleLayers(event), **options)
    torch.testing.assert_close(actual.state.model.state_dict(), expected.state.model.state_dict(), rtol=0, atol=0)


def test_a_cut_by_as_much_as_the_only_lr_scale_is_still_a_cut(tiny):
    rates, cut = Rates(), tiny.At("batch_end", 1, scale(0.5))
    tiny.fit(
        optimizers=lambda model: torch.optim.SGD([{"params": model.parameters(), "lr_scale": 0.5}], 0.5),
        callbacks=[cut, rates],
        max_duration="3ba",
    )
    assert rates.first == [0.25, 0.125, 0.125]


ALL_OF_TORCH = {
    **{name: IN_BATCHES[name] for name in ("one cycle", "cyclic", "cosine", "sequence")},
    "lambda": lambda one: lr_scheduler.LambdaLR(one, lambda step: 1 / (1 + step)),
    "multiplicative": lambda one: lr_scheduler.MultiplicativeLR(one, lambda step: 0.9),
    "step": lambda one: lr_scheduler.StepLR(one, 4),
    "milestones": lambda one: lr_scheduler.MultiStepLR(one, [2, 7]),
    "polynomial": lambda one: lr_scheduler.PolynomialLR(one, 8, 2),
    "restarts": lambda one: lr_scheduler.CosineAnnealingWarmRestarts(one, 2, 2),
    "own cycle": lambda one: lr_scheduler.CyclicLR(one, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle),
    "chain": lambda one: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(one), lr_scheduler.ExponentialLR(one, 0.9)]
    ),
    "swa": lambda one: torch.optim.swa_utils.SWALR(one, 0.01, 8),
}


@pytest.mark.parametrize("name", ALL_OF_TORCH)
def test_each_of_torchs_schedulers_gives_a_plain_loops_rates_and_resumes(tiny, tmp_path, name):
    optimizer, rates = torch.optim.AdamW(tiny.Net().parameters(), lr=0.05), Rates()
    scheduler = ALL_OF_TORCH[name](optimizer)
    options = {"make_scheduler": ALL_OF_TORCH[name], "step_schedulers_every_batch": True}
    unbroken = tiny.fit(callbacks=rates, save_folder=tmp_path, save_interval="6ba", **options)
    assert torch.equal(torch.tensor(rates.seen), plain_rates(optimizer, lambda _: scheduler.step()))
    tiny.assert_identical(tiny.fit(load_path=unbroken.saved_checkpoints[0], **options), unbroken)
