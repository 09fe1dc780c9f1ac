"""Resuming optimizers and layers whose state changes its form while they train."""

import pytest
import torch
from torch import nn

from composer import Callback
from composer_core.testing import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")


def resumed_and_unbroken(tiny, folder, arguments, crash_at):
    saving = {"save_folder": folder, "save_interval": "1ba", "autoresume": True}
    crashing = arguments()
    crashing["callbacks"] = [*crashing.get("callbacks", ()), tiny.At("batch_start", crash_at)]
    with pytest.raises(tiny.Crash):
        tiny.fit(**crashing, **saving)
    resumed = tiny.fit(**arguments(), **saving)
    resumed.close()
    return resumed, tiny.fit(**arguments())


class Thaw(Callback):
    """Adds the body at batch 3. If it ``catches_up``, it also does so itself when a run resumes after that."""

    def __init__(self, catches_up):
        self.catches_up = catches_up

    def fit_start(self, state, logger):
        if self.catches_up and state.timestamp.batch >= 3:
            self.thaw(state)

    def batch_end(self, state, logger):
        if state.timestamp.batch == 3:
            self.thaw(state)

    def thaw(self, state):
        body = state.model.layers[0].requires_grad_()
        state.optimizers[0].add_param_group({"params": body.parameters(), "lr": 0.01})


@pytest.mark.parametrize("crash_at", [2, 3, 6])
@pytest.mark.parametrize("catches_up", [False, True])
def test_a_parameter_group_that_a_callback_added_is_restored(tiny, tmp_path, catches_up, crash_at):
    def arguments():
        model = tiny.Net()
        model.layers[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.layers[-1].parameters())
        schedule = {"schedulers": lambda state: 1 - state.elapsed("dur")}
        return {"model": model, "optimizers": optimizer, "callbacks": [Thaw(catches_up)], **schedule}

    tiny.assert_identical(*resumed_and_unbroken(tiny, tmp_path, arguments, crash_at))


@pytest.mark.filterwarnings("ignore:.*(quantization|quant_min)")
def test_observers_of_quantization_aware_training_take_their_saved_shapes(tiny, tmp_path):
    from torch.ao import quantization

    def arguments():
        model = tiny.Net()
        model.layers = nn.Sequential(quantization.QuantStub(), *model.layers)
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        return {"model": quantization.prepare_qat(model)}

    tiny.assert_identical(*resumed_and_unbroken(tiny, tmp_path, arguments, 4))


def test_a_zero_redundancy_optimizer_resumes_on_two_ranks(tiny, tmp_path):
    def job():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def arguments():
            return {"optimizers": lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)}

        return [run.state.model.state_dict() for run in resumed_and_unbroken(tiny, tmp_path, arguments, 4)]

    for resumed, unbroken in on_ranks(job):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
