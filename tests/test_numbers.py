"""Sixteen-bit weights and outputs, batches with nothing to score, and torchmetrics' wrappers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError, MetricCollection, wrappers
from torchmetrics.classification import BinaryAUROC, MulticlassRecall

from composer import Callback, ComposerModel, Trainer
from composer.functional import compute_ema
from composer.loggers import InMemoryLogger
from composer.metrics import CrossEntropy
from composer.models import ComposerClassifier
from composer.testing import on_ranks
from composer.utils import dist


def build(model, data, lr=0.1, **options):
    options = {"device": "cpu", "progress_bar": False, "max_duration": "1ep", **options}
    return Trainer(model=model, train_dataloader=data, optimizers=torch.optim.SGD(model.parameters(), lr), **options)


def fit(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.fit()
    return trainer.state


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_training_half_precision_weights_warns_and_frozen_ones_do_not(dtype, recwarn):
    data, net = [(torch.randn(4, 4), torch.randint(3, (4,)))], nn.Linear(4, 3)
    net.register_parameter("frozen", nn.Parameter(torch.ones(2, dtype=dtype), requires_grad=False))
    fit(ComposerClassifier(net), data)
    assert not [one for one in recwarn if "rounded away" in str(one.message)]
    with pytest.warns(UserWarning, match=f"2 of the trained parameters are {dtype}"):
        fit(ComposerClassifier(net.to(dtype)), [(data[0][0].to(dtype), data[0][1])])


def test_half_precision_weights_that_are_unfrozen_later_warn_once():
    class Unfreeze(Callback):
        def epoch_end(self, state, logger):
            state.model.requires_grad_(True)

    data, net = [(torch.randn(4, 4), torch.randint(3, (4,)))], nn.Linear(4, 3)
    net.register_parameter("frozen", nn.Parameter(torch.ones(2, dtype=torch.bfloat16), requires_grad=False))
    with pytest.warns(UserWarning, match="rounded away") as caught:
        fit(ComposerClassifier(net), data, max_duration="3ep", callbacks=Unfreeze())
    assert len(caught) == 1


def test_an_average_kept_by_hand_in_half_precision_warns():
    net = nn.Linear(2, 2).bfloat16()
    with pytest.warns(UserWarning, match="ema_model has torch.bfloat16") as caught:
        compute_ema(net, copy.deepcopy(net).float())
        compute_ema(net, copy.deepcopy(net))
    assert [one.filename for one in caught] == [__file__]


def test_metrics_get_float32_outputs():
    net, inputs = nn.Linear(1, 1, bias=False), torch.arange(7.0, 15.0)[:, None]  # whose sigmoids are all 1 in bf16
    nn.init.ones_(net.weight)
    data, metrics = (
        [(inputs, (inputs[:, 0] > 10).long())],
        {"train_metrics": BinaryAUROC(), "val_metrics": BinaryAUROC()},
    )
    model = ComposerClassifier(net, loss_fn=lambda logits, _: logits.mean(), **metrics)
    state = fit(model, data, lr=0, eval_dataloader=data, precision="amp_bf16")
    assert state.eval_scores["eval"]["BinaryAUROC"] == state.train_metrics["BinaryAUROC"].compute() == 1


class Regression(ComposerModel):
    def __init__(self):
        super().__init__()
        self.error = MeanSquaredError()

    def forward(self, batch):
        return batch[0]

    def loss(self, outputs, batch):
        return outputs.mean()

    def get_metrics(self, is_train):
        return {"error": self.error}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs, batch[1])


def test_a_metric_that_was_cast_with_its_model_sums_in_float32():
    ones = torch.ones(1, dtype=torch.bfloat16)
    trainer = Trainer(model=Regression().to(torch.bfloat16), device="cpu", progress_bar=False)
    trainer.eval([(32 * ones, 0 * ones), *[(ones, 0 * ones)] * 7])  # in bf16, 1024 + 1 is 1024
    assert trainer.state.eval_scores["eval"]["error"] == (1024 + 7) / 8


def divided_by_count(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()


@pytest.mark.parametrize("loss_fn", [functional.cross_entropy, divided_by_count])
@pytest.mark.parametrize("microbatch", [None, 2])
def test_a_batch_with_nothing_to_score_changes_nothing_and_logs_no_nan(microbatch, loss_fn):
    net, logger = nn.Linear(4, 3), InMemoryLogger()
    plain, full = copy.deepcopy(net), (torch.randn(4, 4), torch.randint(3, (4,)))
    empty = (torch.randn(4, 4), torch.full((4,), -100))
    model = ComposerClassifier(net, loss_fn=loss_fn, train_metrics=CrossEntropy())
    fit(model, [empty, full], loggers=logger, nonfinite_policy="stop", device_train_microbatch_size=microbatch)
    functional.cross_entropy(plain(full[0]), full[1]).backward()
    torch.testing.assert_close(net.weight, plain.weight - 0.1 * plain.weight.grad)
    assert all(math.isfinite(value) for series in logger.data.values() for _, value in series)
    assert len(logger.data["metrics/train/CrossEntropy"]) == 1


def test_a_loss_that_diverged_is_still_nan():
    state = fit(ComposerClassifier(nn.Linear(4, 3)), [(torch.full((4, 4), math.nan), torch.randint(3, (4,)))])
    assert state.losses["total"].isnan()


def wrapped_metrics():
    recall = MulticlassRecall(3, average="micro")
    return {
        "classwise": wrappers.ClasswiseWrapper(MulticlassRecall(3, average=None), prefix="class"),
        "extremes": wrappers.MinMaxMetric(recall.clone()),
        "tracker": wrappers.MetricTracker(recall.clone()),
        "running": wrappers.Running(recall.clone(), window=8),
        "transformed": wrappers.LambdaInputTransformer(recall.clone(), transform_pred=lambda logits: -logits),
        "bootstrap": wrappers.BootStrapper(recall.clone(), 2, sampling_strategy="multinomial"),
        "composed": 1 - recall.clone(),
        "collection": MetricCollection({"recall": recall.clone()}),
    }


def score_with_wrappers():
    torch.manual_seed(0)
    net, inputs, labels = nn.Linear(4, 3), torch.randn(16, 4), torch.arange(16) % 3
    loader, logger = DataLoader(TensorDataset(inputs, labels), 4), InMemoryLogger()
    model = ComposerClassifier(net, train_metrics=wrapped_metrics(), val_metrics=wrapped_metrics())
    loggers = [logger] if dist.get_global_rank() == 0 else []  # only one rank computes the training metrics
    state = fit(model, loader, lr=0, eval_dataloader=loader, loggers=loggers, max_duration="2ep")
    right = (net(inputs).argmax(1) == labels).float()
    expected = dict.fromkeys(["extremes/raw", "tracker", "running", "collection/recall"], right.mean())
    expected |= {f"classwise/class{one}": right[labels == one].mean() for one in range(3)}
    expected |= {"composed": 1 - right.mean(), "transformed": (net(inputs).argmin(1) == labels).float().mean()}
    torch.testing.assert_close({name: state.eval_scores["eval"][name] for name in expected}, expected)
    return logger, right


def test_wrapped_metrics_are_scored_and_a_running_one_spans_batches():
    logger, right = score_with_wrappers()
    assert float(logger.data["metrics/train/running"][-1][1]) == pytest.approx(right.mean())


def on_a_rank():
    score_with_wrappers()
    return dist.get_world_size()


def test_wrapped_metrics_are_scored_on_two_ranks():
    assert on_ranks(on_a_rank) == [2, 2]


def test_a_multitask_wrapper_gets_its_dicts_whole():
    class Tasks(nn.Linear):
        def forward(self, inputs):
            return {"size": super().forward(inputs)}

    net, data = Tasks(4, 2), [(torch.randn(8, 4), {"size": torch.randn(8, 2)})]
    metric = wrappers.MultitaskWrapper({"size": MetricCollection([MeanSquaredError()])})
    model = ComposerClassifier(net, None, [], metric, lambda outputs, _: outputs["size"].mean())
    found = fit(model, data, eval_dataloader=data).eval_scores["eval"]["MultitaskWrapper/size/MeanSquaredError"]
    assert found == pytest.approx(functional.mse_loss(net(data[0][0])["size"], data[0][1]["size"]).item())
