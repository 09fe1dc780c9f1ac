"""Default metrics, losses and methods on binary, multi-label, regression and token targets, and with class weights."""

import collections
import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from composer import Algorithm, Callback, ComposerModel, Event, Trainer, models
from composer.algorithms import (
    AugMix,
    ColOut,
    CutMix,
    ImportanceSampling,
    LabelSmoothing,
    MixUp,
    ProgressiveResizing,
    RandAugment,
    SelectiveBackprop,
)
from composer.functional import smooth_labels
from composer.loggers import InMemoryLogger
from composer.models import ComposerClassifier
from composer.testing import algorithm_suite

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BCE = functional.binary_cross_entropy_with_logits


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def fit(model, data, duration="1ep", lr=0.1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    options = {"device": "cpu", "progress_bar": False, "seed": 0, **options}
    trainer = Trainer(model=model, train_dataloader=data, optimizers=optimizer, max_duration=duration, **options)
    trainer.fit()
    return trainer


def about(expected):
    return pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-5)


def scores(model, *batches):
    trainer = fit(model, list(batches), lr=0, eval_dataloader=list(batches), loggers=InMemoryLogger())
    return {name: float(score) for name, score in trainer.state.eval_scores["eval"].items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("tail", [nn.Identity(), nn.Flatten(0)])
def test_one_logit_gets_the_binary_scores(tail, shape, dtype):
    inputs, bits, layer = torch.randn(32, 4), torch.randint(2, (32,)), nn.Linear(4, 1)
    model = ComposerClassifier(nn.Sequential(layer, tail), loss_fn=lambda x, y: BCE(x.flatten(), y.flatten().float()))
    logits = layer(inputs).detach().flatten()
    expected = {"BinaryAccuracy": ((logits > 0) == bits).float().mean(), "CrossEntropy": BCE(logits, bits.float())}
    assert scores(model, (inputs, bits.view(shape).to(dtype))) == about(expected)


def test_a_probability_is_cut_at_a_half():
    inputs, bits = torch.randn(32, 4), torch.randint(2, (32, 1)).float()
    net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    chances = net(inputs).detach()
    expected = {"BinaryAccuracy": (chances.round() == bits).float().mean(), "CrossEntropy": nn.BCELoss()(chances, bits)}
    assert scores(ComposerClassifier(net, loss_fn=nn.BCELoss()), (inputs, bits)) == about(expected)


def test_one_output_with_a_cross_entropy_over_classes_is_refused():
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        fit(ComposerClassifier(nn.Linear(4, 1)), [(torch.randn(4, 4), torch.ones(4, 1))])


def test_multi_label_targets_are_scored_for_each_output_even_in_a_batch_that_is_one_hot():
    inputs, net = torch.randn(9, 4), nn.Linear(4, 3)
    labels = torch.cat([torch.eye(3), torch.randint(2, (6, 3)).float()])
    with pytest.warns(UserWarning, match="multi-label"):
        found = scores(ComposerClassifier(net, loss_fn=BCE), *zip(inputs.split(3), labels.split(3), strict=True))
    logits = net(inputs).detach()
    expected = {"MultilabelAccuracy": ((logits > 0) == labels).float().mean(), "CrossEntropy": BCE(logits, labels)}
    assert found == about(expected)


@pytest.mark.parametrize("width", [1, 3])
def test_a_regression_gets_no_accuracy(width):
    with pytest.warns(UserWarning, match="val_metrics"):
        model = ComposerClassifier(nn.Linear(4, width), loss_fn=nn.MSELoss())
        assert scores(model, (torch.randn(8, 4), torch.randn(8, width))) == {}


FORMS = {
    "one-hot": (lambda labels: functional.one_hot(labels, 3).float(), BCE),
    "column": (lambda labels: labels[:, None], lambda x, y: functional.cross_entropy(x, y[:, 0])),
    "floats": (lambda labels: labels.float(), lambda x, y: functional.cross_entropy(x, y.long())),
}


@pytest.mark.parametrize("form", FORMS)
def test_classes_in_any_form_get_the_same_scores(form):
    inputs, labels, net = torch.randn(32, 4), torch.randint(3, (32,)), nn.Linear(4, 3)
    logits = net(inputs).detach()
    assert scores(ComposerClassifier(net, loss_fn=FORMS[form][1]), (inputs, FORMS[form][0](labels))) == about(
        {
            "MulticlassAccuracy": (logits.argmax(1) == labels).float().mean(),
            "CrossEntropy": functional.cross_entropy(logits, labels),
        }
    )


def test_tokens_with_the_classes_last_are_scored_and_an_ambiguous_shape_warns():
    net, inputs, labels = nn.Linear(4, 3), torch.randn(6, 5, 4), torch.randint(3, (6, 5))
    labels[:, 0] = -100

    def model():
        return ComposerClassifier(net, loss_fn=lambda x, y: functional.cross_entropy(x.mT, y))

    expected = (net(inputs).argmax(-1) == labels)[:, 1:].float().mean()
    assert scores(model(), (inputs, labels))["MulticlassAccuracy"] == pytest.approx(expected)
    with pytest.warns(UserWarning, match="as many tokens as classes"):
        scores(model(), (inputs[:, :3], labels[:, :3]))


class Heads(nn.Module):
    """As torchvision's GoogLeNet and Inception: named auxiliary outputs in training, and the logits alone otherwise."""

    def __init__(self, names):
        super().__init__()
        self.heads, self.names = nn.ModuleList(nn.Linear(4, 3) for _ in names), names

    def forward(self, inputs):
        outputs = collections.namedtuple("Outputs", self.names)(*(head(inputs) for head in self.heads))
        return outputs if self.training else outputs.logits


@pytest.mark.parametrize(
    "weights", [{"logits": 1, "aux_logits": 0.4}, {"logits": 1, "aux_logits2": 0.3, "aux_logits1": 0.3}]
)
def test_auxiliary_heads_are_trained_and_the_main_one_is_scored(weights):
    net, inputs, labels = Heads(list(weights)), torch.randn(16, 4), torch.randint(3, (16,))
    outputs = net(inputs)
    loss = sum(weight * functional.cross_entropy(getattr(outputs, name), labels) for name, weight in weights.items())
    state = fit(ComposerClassifier(net), [(inputs, labels)]).state
    assert float(state.losses["total"]) == pytest.approx(loss.item())
    assert state.train_metrics["MulticlassAccuracy"].compute() == (outputs.logits.argmax(1) == labels).float().mean()


class Own(ComposerModel):
    def __init__(self, net, loss_fn):
        super().__init__()
        self.net, self.loss_fn = net, loss_fn

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, outputs, batch):
        return self.loss_fn(outputs, batch[1])


@pytest.mark.parametrize(("wrap", "microbatch"), [(ComposerClassifier, None), (ComposerClassifier, 3), (Own, None)])
@pytest.mark.parametrize("mixing", [None, "targets", "losses"])
def test_class_weights_with_smoothing_and_mixing_equal_torchs(mixing, wrap, microbatch):
    weights, labels = torch.tensor([1.0, 2.0, 30.0]), torch.tensor([0, 1, 2, 255, 0, 0, 2, 1])
    net, seen = nn.Linear(8, 3), []
    plain = copy.deepcopy(net)

    class Inputs(Callback):
        def before_forward(self, state, logger):
            seen.append(state.batch[0])

    methods = [LabelSmoothing(0.1), *([MixUp(5.0, mixing == "losses")] if mixing else [])]
    model = wrap(net, loss_fn=nn.CrossEntropyLoss(weights, ignore_index=255))
    options = {"algorithms": methods, "callbacks": Inputs(), "device_train_microbatch_size": microbatch}
    fit(model, [(torch.eye(8), labels)], **options)
    shares = torch.cat(seen)  # row i holds each source's share of sample i
    pairs = plain(shares).repeat_interleave(8, dim=0), labels.repeat(8)
    each = functional.cross_entropy(*pairs, weights, ignore_index=255, label_smoothing=0.1, reduction="none")
    ((each * shares.flatten()).sum() / weights[labels[labels != 255]].sum()).backward()
    torch.testing.assert_close(net.weight, plain.weight - 0.1 * plain.weight.grad)


@pytest.mark.parametrize("method", [LabelSmoothing, MixUp])
def test_a_label_that_is_no_class_is_reported_once(method):
    with pytest.warns(UserWarning, match="label 3 is none of the model's 3 classes") as caught:
        fit(
            ComposerClassifier(nn.Linear(4, 3)), [(torch.randn(6, 4), torch.arange(6) % 3 + 1)] * 3, algorithms=method()
        )
    assert len(caught) == 1


def test_smooth_labels_reports_a_label_that_is_no_class():
    with pytest.warns(UserWarning, match="label 3 is none"):
        smooth_labels(torch.zeros(3, 3), torch.tensor([1, 3, -100]))


REFUSED = [
    (LabelSmoothing, torch.rand(16, 3), functional.mse_loss),
    (LabelSmoothing, torch.randn(16, 3) * 5, lambda x, y: (x - y).square().mean()),
    (ImportanceSampling, torch.ones(16, 3), BCE),
    (ImportanceSampling, torch.rand(16, 3) * 5, lambda x, y: (x - y).square().mean()),
    (ImportanceSampling, torch.eye(3)[torch.arange(16) % 3], lambda x, y: BCE(x, y.view(-1, 3).float())),
]


@pytest.mark.parametrize(("method", "labels", "loss_fn"), REFUSED)
def test_a_method_that_would_change_the_targets_refuses_before_the_first_step(method, labels, loss_fn):
    model = Own(nn.Linear(4, 3), loss_fn)
    before = model.net.weight.clone()
    with pytest.raises(ValueError, match="Leave"):
        fit(model, DataLoader(TensorDataset(torch.randn(16, 4), labels), 8), "2ep", algorithms=method())
    assert torch.equal(model.net.weight, before)


def pooling():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


@pytest.mark.parametrize("method", [ProgressiveResizing, ColOut, MixUp, CutMix, RandAugment, AugMix])
def test_a_second_view_that_a_method_leaves_behind_is_reported(method):
    batch = torch.rand(4, 3, 8, 8), torch.randint(2, (4,)), torch.rand(4, 3, 8, 8)
    with pytest.warns(UserWarning, match="another view"):
        fit(ComposerClassifier(pooling()), [batch], algorithms=method())


def test_two_views_are_shrunk_together_on_request():
    model, views = Own(pooling(), lambda outputs, _: outputs.sum()), tuple(torch.rand(2, 4, 3, 8, 8))
    batch = fit(model, [views], algorithms=ProgressiveResizing(resize_targets=True)).state.batch
    assert [view.shape[-1] for view in batch] == [4, 4]


def test_the_samples_that_selective_backprop_keeps_know_their_indices():
    data = DataLoader(TensorDataset(torch.randn(8, 4), torch.randint(3, (8,)), torch.arange(8)), 8, shuffle=True)
    state = fit(ComposerClassifier(nn.Linear(4, 3)), data, algorithms=SelectiveBackprop(start=0)).state
    assert len(state.batch[2]) == 4 and list(state.microbatch.sample_indices) == state.batch[2].tolist()


class EditsLabels(Algorithm):
    events = (Event.BEFORE_TRAIN_BATCH,)

    def __init__(self, edit):
        self.edit = edit

    def apply(self, event, state, logger):
        state.batch_set_item(1, self.edit(state.batch_get_item(1)))


def floats(edit):
    return lambda labels: edit(labels) if labels.is_floating_point() else labels


BROKEN = {
    "binary labels": floats(lambda labels: labels * 1.5),
    "multi-label targets": floats(lambda labels: labels / labels.sum(1, keepdim=True)),
    "a regression": floats(lambda labels: labels * 0.9 + 0.025),
    "class weights": lambda labels: functional.one_hot(labels, 4).float(),
    "token labels": lambda labels: labels.clamp(min=0),
}


def check_targets(make, folder):
    suite = algorithm_suite(make)
    (check,) = [one for one in suite.pytestmark[0].args[1] if one.__name__ == "is_right_for_any_target_or_refuses"]
    suite(check, folder)


@pytest.mark.parametrize("kind", BROKEN)
def test_the_suite_fails_a_method_that_is_wrong_for_a_kind_of_target(kind, tmp_path):
    with pytest.raises(AssertionError, match=f"With {kind},"):
        check_targets(functools.partial(EditsLabels, BROKEN[kind]), tmp_path)


def refuse(labels):
    raise ValueError("Only class indices will do.")


def warn_and_double(labels):
    warnings.warn("These labels are not class indices.", stacklevel=1)
    return labels * 2


@pytest.mark.parametrize("edit", [refuse, warn_and_double, lambda labels: labels.flip(0)])
def test_the_suite_passes_a_method_that_refuses_warns_or_is_right(edit, tmp_path):
    check_targets(functools.partial(EditsLabels, floats(edit)), tmp_path)


def tiny_bert(**settings):
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    return models.create_bert_classification(3, model_config={**sizes, "num_attention_heads": 1, **settings})


def test_berts_default_metrics_follow_its_problem_type():
    batch = {"input_ids": torch.randint(1, 8, (6, 4)), "labels": torch.randint(2, (6, 3)).float()}
    model = tiny_bert(problem_type="multi_label_classification").eval()
    right = (model(batch).logits > 0) == batch["labels"]
    assert scores(model, batch) == about({"MultilabelAccuracy": right.float().mean()})
    model = tiny_bert(problem_type="regression").eval()
    expected = model(batch).loss.detach()
    assert scores(model, batch) == about({"MeanSquaredError": expected})
    with pytest.raises(ValueError, match="one class for each sample"):
        scores(tiny_bert(), batch)


def test_an_overlap_of_one_logit_is_refused():
    from composer_models_segmentation import MIoU

    with pytest.raises(ValueError, match="num_classes=2"):
        MIoU(1)


@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 2.0, 30.0])}, {"ignore_index": 2}])
def test_weights_that_the_model_does_not_report_warn_once_when_a_batch_is_split(options):
    data, loss_fn = [(torch.randn(7, 4), torch.tensor([0, 0, 0, 0, 2, 1, 2]))] * 2, nn.CrossEntropyLoss(**options)
    fit(Own(nn.Linear(4, 3), loss_fn), data)
    fit(ComposerClassifier(nn.Linear(4, 3), loss_fn=loss_fn), data, device_train_microbatch_size=4)
    with pytest.warns(UserWarning, match="loss_denominator") as caught:
        fit(Own(nn.Linear(4, 3), loss_fn), data, device_train_microbatch_size=4)
    assert len(caught) == 1


WEIGHTS = torch.tensor([1.0, 2.0, 9.0])


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda z, y: functional.cross_entropy(z, y, WEIGHTS, label_smoothing=0.1), "loss_denominator"),
        (lambda z, y: 2 * functional.cross_entropy(z, y, WEIGHTS) + z.square().mean(), "loss_denominator"),
        (nn.CrossEntropyLoss(reduction="sum"), "is a sum"),
    ],
)
def test_a_smoothed_combined_or_summed_loss_that_microbatches_change_warns(loss_fn, message):
    data = [(torch.randn(7, 4), torch.tensor([0, 0, 0, 0, 2, 1, 2]))]
    fit(Own(nn.Linear(4, 3), loss_fn), data)
    with pytest.warns(UserWarning, match=message):
        fit(Own(nn.Linear(4, 3), loss_fn), data, device_train_microbatch_size=4)


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.MultiMarginLoss(weight=WEIGHTS),
        nn.CrossEntropyLoss(WEIGHTS, reduction="none"),
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        lambda z, y: functional.cross_entropy(z, y, reduction="sum") / len(y),
    ],
)
def test_microbatches_give_the_whole_batchs_step_however_class_weights_are_averaged(loss_fn):
    inputs, labels, net = torch.randn(7, 4), torch.tensor([0, 0, 0, 0, 2, 1, 2]), nn.Linear(4, 3)
    expected = net.weight - 0.1 * torch.autograd.grad(loss_fn(net(inputs), labels).mean(), net.weight)[0]
    fit(ComposerClassifier(net, loss_fn=loss_fn), [(inputs, labels)], device_train_microbatch_size=4)
    torch.testing.assert_close(net.weight, expected)


def test_probabilities_under_a_loss_of_the_users_own_are_recognised_or_reported():
    def classifier(*tail):
        net = nn.Sequential(linear, *tail)
        return ComposerClassifier(net, loss_fn=lambda outputs, labels: functional.binary_cross_entropy(outputs, labels))

    linear, inputs = nn.Linear(4, 1), torch.randn(32, 4)
    batch = (inputs, (linear(inputs)[:, 0] > 0).float())
    assert scores(classifier(nn.Sigmoid(), nn.Flatten(0)), batch)["BinaryAccuracy"] == 1
    with pytest.warns(UserWarning, match="takes the outputs for logits"):
        scores(classifier(nn.Hardsigmoid(), nn.Flatten(0)), batch)


@pytest.mark.parametrize("microbatch", [None, 2])
def test_a_cross_entropy_over_nothing_is_zero_though_the_model_reports_no_denominator(microbatch):
    data, options = [(torch.randn(4, 4), torch.full((4,), -100))], {"device_train_microbatch_size": microbatch}
    trainer = fit(Own(nn.Linear(4, 3), functional.cross_entropy), data, nonfinite_policy="stop", **options)
    assert trainer.state.losses["total"] == 0
