import copy

import pytest
import torch
from small_run import BATCHES, fit, new_model
from torch import nn

from composer import Trainer
from composer.optim import ScheduleFreeAdamW
from composer.testing import assert_same_weights, optimizer_suite

test_conformance = optimizer_suite(ScheduleFreeAdamW, invalid=[{"lr": -1}])


@pytest.mark.parametrize("warmup_steps", [0, 3])
def test_both_points_follow_the_papers_three_sequences(warmup_steps):
    weight = nn.Parameter(torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64))
    optimizer = ScheduleFreeAdamW([weight], 0.1, (0.8, 0.9), weight_decay=0.2, warmup_steps=warmup_steps)
    x, z, v, rates = weight.detach().clone(), weight.detach().clone(), 0, []
    for step in range(1, 7):
        y = 0.2 * z + 0.8 * x
        torch.testing.assert_close(weight, y)
        weight.grad = weight.detach() ** 3
        optimizer.step()
        rates.append(0.1 * min(1, step / warmup_steps) if warmup_steps else 0.1)
        v = 0.9 * v + 0.1 * y**6
        z = z - rates[-1] * (y**3 / ((v / (1 - 0.9**step)).sqrt() + 1e-8) + 0.2 * y)
        x = x + (z - x) * rates[-1] ** 2 / sum(rate**2 for rate in rates)
        for _ in range(2):  # a second call changes nothing
            optimizer.eval()
            torch.testing.assert_close(weight, x)
        with pytest.raises(RuntimeError, match="optimizer.train"):
            optimizer.step()
        optimizer.train()


def fit_schedule_free(**arguments):
    model = new_model()
    return fit(model=model, optimizers=ScheduleFreeAdamW(model.parameters(), 0.1, warmup_steps=3), **arguments)


def test_evaluating_and_resuming_leave_the_run_identical(tmp_path):
    unbroken = fit_schedule_free()
    watched = fit_schedule_free(eval_dataloader=BATCHES, eval_interval="2ba", save_folder=tmp_path, save_interval="2ba")
    assert_same_weights(watched, unbroken)
    for checkpoint in watched.saved_checkpoints[:-1]:
        assert_same_weights(fit_schedule_free(load_path=checkpoint), unbroken)


def test_prediction_uses_the_average_with_its_own_batch_norm_statistics():
    trainer = fit_schedule_free()
    (predicted,) = trainer.predict(BATCHES[:1])
    trainer.state.optimizers[0].eval()
    layers = trainer.state.model.layers
    torch.optim.swa_utils.update_bn(BATCHES, layers)
    torch.testing.assert_close(predicted, layers.eval()(BATCHES[0][0]))


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0, 0.9)}, {"warmup_steps": -1}, {"batch_norm_batches": -1}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ScheduleFreeAdamW(new_model().parameters(), **bad)


def test_a_copy_keeps_its_number_of_batch_norm_batches():
    assert copy.deepcopy(ScheduleFreeAdamW(new_model().parameters(), batch_norm_batches=3)).batch_norm_batches == 3


def test_both_kinds_of_checkpoint_hold_the_average_and_the_model_is_left_alone(tmp_path):
    whole = fit_schedule_free(save_folder=tmp_path / "whole")
    with pytest.warns(UserWarning, match="weights-only.*BatchNorm"):
        light = fit_schedule_free(save_folder=tmp_path / "light", save_weights_only=True)
    assert_same_weights(light, whole)
    whole.state.optimizers[0].eval()
    saved = torch.load(whole.saved_checkpoints[-1])["state"]["optimizers"]["ScheduleFreeAdamW"]["average"]
    torch.testing.assert_close(saved, dict(whole.state.model.named_parameters()), rtol=0, atol=0)
    saved = torch.load(light.saved_checkpoints[-1])["state"]["model"]
    torch.testing.assert_close(saved, dict(whole.state.model.state_dict()), rtol=0, atol=0)


def loaded(trainer, **arguments):
    model, path = new_model(), trainer.saved_checkpoints[-1]
    return Trainer(
        model=model,
        optimizers=ScheduleFreeAdamW(model.parameters()),
        load_path=path,
        seed=17,
        device="cpu",
        **arguments,
    )


@pytest.mark.filterwarnings("ignore:A weights-only checkpoint")
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_loaded_model_predicts_the_same_with_the_training_data_and_warns_without(weights_only, tmp_path):
    trainer = fit_schedule_free(save_folder=tmp_path, save_weights_only=weights_only)
    again = loaded(trainer, train_dataloader=BATCHES, max_duration="2ep")
    torch.testing.assert_close(again.predict(BATCHES), trainer.predict(BATCHES))
    with pytest.warns(UserWarning, match="BatchNorm statistics.*train_dataloader"):
        loaded(trainer).predict(BATCHES)


def test_saving_only_the_weights_warns_of_an_optimizer_that_does_not_give_its_average(tmp_path):
    class Foreign(torch.optim.SGD):
        eval = train = lambda self: None

    model = new_model()
    with pytest.warns(UserWarning, match="lacks the average of Foreign"):
        fit(model=model, optimizers=Foreign(model.parameters()), save_folder=tmp_path, save_weights_only=True)


def test_taking_only_the_weights_of_a_whole_checkpoint_warns_that_they_are_not_the_average(tmp_path):
    (*_, last) = fit_schedule_free(save_folder=tmp_path).saved_checkpoints
    with pytest.warns(UserWarning, match="these are its training weights"):
        fit_schedule_free(load_path=last, load_weights_only=True)
