"""The optimizers of torch and timm, and those with modes, beside a plain loop and through a resume."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from composer.algorithms import GradientClipping
from composer.optim import ScheduleFreeAdamW


def plain_loop(model, optimizer, batches):
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := model.loss(model(batch), batch)).backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return model.state_dict()


def check(tiny, folder, make, make_model=None, ready=lambda optimizer: None):
    batches, make_model = list(DataLoader(tiny.Samples(), 5)), make_model or (lambda: tiny.Net(dropout=0))
    model = make_model()
    ready(optimizer := make(model))
    expected = plain_loop(model, optimizer, batches * 2)
    options = {"train_dataloader": batches, "optimizers": make, "eval_dataloader": batches[:1]}
    unbroken = tiny.fit(make_model(), save_folder=folder, save_interval="5ba", **options)
    for run in (unbroken, tiny.fit(make_model(), load_path=unbroken.saved_checkpoints[0], **options)):
        torch.testing.assert_close(run.state.model.state_dict(), expected, rtol=0, atol=0)


DENSE = [name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", "SparseAdam")]


@pytest.mark.filterwarnings("ignore:No optimizer holds")
@pytest.mark.parametrize("name", DENSE)
def test_each_of_torchs_optimizers_equals_a_plain_loop_and_resumes(tiny, tmp_path, name):
    def make(model):
        parameters = [one for one in model.parameters() if one.ndim == 2 or name != "Muon"]
        return getattr(torch.optim, name)(parameters, lr=0.01, **({"max_iter": 2} if name == "LBFGS" else {}))

    check(tiny, tmp_path, make)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients_equal_a_plain_loop_and_resume(tiny, tmp_path, kind):
    class Lookup(tiny.Net):
        def __init__(self):
            super().__init__()
            self.layers = nn.Embedding.from_pretrained(torch.arange(60.0).view(20, 3).cos(), freeze=False, sparse=True)

        def forward(self, batch):
            return self.layers(batch[2])

    check(tiny, tmp_path, lambda model: kind(model.parameters(), lr=0.1), Lookup)


def from_timm(name):
    from timm.optim import create_optimizer_v2

    return lambda model: create_optimizer_v2(model, name, lr=0.01)


@pytest.mark.parametrize("name", ["lamb", "lookahead_adam", "madgrad"])
def test_timms_optimizers_equal_a_plain_loop_and_resume(tiny, tmp_path, name):
    check(tiny, tmp_path, from_timm(name))


def test_an_optimizer_that_differentiates_the_gradients_is_refused(tiny):
    with pytest.raises(ValueError, match="Adahessian differentiates"):
        tiny.fit(optimizers=from_timm("adahessian"))


def test_clipping_that_a_closure_bypasses_is_reported(tiny):
    options = {"algorithms": GradientClipping("norm", 0.1), "max_duration": "1ba"}
    with pytest.warns(UserWarning, match="GradientClipping does to them has no effect"):
        tiny.fit(optimizers=lambda model: torch.optim.LBFGS(model.parameters(), max_iter=1), **options)


class WithModes(torch.optim.SGD):
    """As the schedulefree package's: built in eval mode, in which the model holds other weights and steps fail."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters, "train_mode": False}], lr=0.1)

    def train(self, mode=True):
        (group,) = self.param_groups
        if group["train_mode"] != mode:
            for parameter in group["params"]:
                parameter.data *= 2 if mode else 0.5
        group["train_mode"] = mode

    def eval(self):
        self.train(False)

    def step(self, closure=None):
        assert self.param_groups[0]["train_mode"]
        return super().step(closure)


def test_an_optimizer_with_modes_is_switched_to_training(tiny, tmp_path):
    check(tiny, tmp_path, lambda model: WithModes(model.parameters()), ready=WithModes.train)


@pytest.mark.parametrize("kind", [WithModes, ScheduleFreeAdamW])
def test_evaluating_leaves_an_optimizer_in_the_mode_that_the_user_chose(tiny, kind):
    def two_fits(evaluates):
        trainer = tiny.fit(optimizers=lambda model: kind(model.parameters()), max_duration="3ba")
        trainer.state.optimizers[0].eval()
        if evaluates:
            trainer.eval(DataLoader(tiny.Samples(), 20))
        trainer.fit(duration="2ba")
        return trainer

    tiny.assert_identical(two_fits(True), two_fits(False))
