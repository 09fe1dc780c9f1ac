import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from composer import Callback
from composer.algorithms import ChunkedCrossEntropy, LabelSmoothing
from composer.functional import lazy_logits
from composer.metrics import LanguageCrossEntropy, MaskedAccuracy
from composer.models import HuggingFaceModel
from composer.testing import Task, algorithm_suite, assert_same_weights
from composer.utils.module_surgery import NoEffectWarning

VOCABULARY = 101
SIZE = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {"intermediate_size": 8, "num_key_value_heads": 1, "initializer_range": 0.5}
MODELS = {
    "gpt2": ("CausalLM", {"bos_token_id": 1, "eos_token_id": 1}),
    "llama": ("CausalLM", {**DECODER, "tie_word_embeddings": True}),
    "qwen2": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", {**DECODER, "head_dim": 4, "final_logit_softcapping": 0.7, "attn_logit_softcapping": None}),
    "granite": ("CausalLM", {**DECODER, "logits_scaling": 3.0}),
    "bert": ("MaskedLM", {"intermediate_size": 8}),
    "t5": ("Seq2SeqLM", {"d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0}),
}

test_conformance = algorithm_suite(
    functools.partial(ChunkedCrossEntropy, chunk_size=50), task="tokens", invalid=[{"chunk_size": 0}]
)


def build(family="llama"):
    head, settings = MODELS[family]
    config = transformers.AutoConfig.for_model(family, **SIZE, **settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def samples():
    rows = torch.randint(VOCABULARY, (16, 10))
    return [{"input_ids": ids, "labels": ids.where(torch.rand(10) < 0.5, -100)} for ids in rows]


def loss_and_gradients(network, loss):
    return loss, torch.autograd.grad(3 * loss, list(network.parameters()), allow_unused=True)


class Largest(TorchDispatchMode):
    """Notes the most rows of logits that any operation gave."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("family", MODELS)
def test_the_loss_and_the_gradients_are_the_models_own_and_only_a_chunk_of_logits_exists(family):
    torch.manual_seed(0)
    network, batch = build(family).double().eval(), torch.utils.data.default_collate(samples())
    expected = loss_and_gradients(network, network(**batch).loss)
    with lazy_logits(network, chunk_size=9), Largest() as largest:
        actual = loss_and_gradients(network, network(**batch).loss)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)  # causal models cast their logits to float32
    assert largest.rows == 9


LOSSES = {
    "shifted": lambda x, y: functional.cross_entropy(x[..., :-1, :].contiguous().view(-1, 7), y[:, 1:].flatten()),
    "classes second": lambda x, y: nn.CrossEntropyLoss(label_smoothing=0.2)(x.permute(0, 2, 1), y),
    "capped": lambda x, y: functional.cross_entropy((2 * torch.tanh(x / 2)).flatten(0, 1), y.flatten()),
    "masked": lambda x, y: functional.cross_entropy(x[y >= 0], y[y >= 0], reduction="sum"),
    "another ignored label": lambda x, y: functional.cross_entropy(x.mT, y.clamp_min(0), ignore_index=0),
    "last position": lambda x, y: functional.cross_entropy(x[:, -1], y[:, -1]),
}
NEED_ALL = {
    "class weights": lambda x, y: functional.cross_entropy(x.mT, y, torch.arange(7.0).double()),
    "a part of the classes": lambda x, y: functional.cross_entropy(x[..., :6].mT, y.clamp_max(5)),
    "z-loss": lambda x, y: functional.cross_entropy(x.mT, y) + x.logsumexp(-1).square().mean(),
    "in place": lambda x, y: (x.div_(2), functional.cross_entropy(x.mT, y))[1],
    "in place, under a view": lambda x, y: (view := x.mT, x.div_(2), functional.cross_entropy(view, y))[2],
    "scrambled": lambda x, y: functional.cross_entropy(x.view(3, 7, 5), y),
}


@pytest.mark.parametrize("name", LOSSES | NEED_ALL)
def test_any_loss_is_right_and_the_usual_ones_are_chunked(name):
    torch.manual_seed(0)
    layer, hidden = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 7)).double(), torch.randn(3, 5, 4).double()
    labels, loss = torch.randint(7, (3, 5)).where(torch.rand(3, 5) < 0.7, -100), (LOSSES | NEED_ALL)[name]
    expected = loss_and_gradients(layer, loss(layer(hidden), labels))
    with lazy_logits(layer, chunk_size=2) as chunking:
        torch.testing.assert_close(loss_and_gradients(layer, loss(layer(hidden), labels)), expected, rtol=0, atol=1e-12)
    assert (chunking.needed_by is None) == (name in LOSSES)


class Smoothed(HuggingFaceModel):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs.logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.2)


def test_label_smoothing_is_torchs_and_leaves_the_metrics_alone():
    def fit(kind, *methods):
        task = Task(lambda: kind(build(), metrics=[LanguageCrossEntropy()]), samples)
        return task.fit(exact=True, algorithms=methods, device_train_microbatch_size=3)

    ours, plain = fit(HuggingFaceModel, ChunkedCrossEntropy(), LabelSmoothing(0.2, "labels")), fit(Smoothed)
    assert_same_weights(ours, plain, tolerance=1e-5)
    torch.testing.assert_close(*(one.state.train_metrics["LanguageCrossEntropy"].compute() for one in (ours, plain)))


class Logits(Callback):
    def batch_end(self, state, logger):
        self.after_the_step = state.outputs.logits.clone()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("amp_bf16", 0.1)])
def test_metrics_and_callbacks_that_need_logits_get_them(precision, tolerance):
    def results(*methods):
        metrics = [LanguageCrossEntropy(), MaskedAccuracy(), MulticlassAccuracy(VOCABULARY, 20, ignore_index=-100)]
        task, watcher = Task(lambda: HuggingFaceModel(build(), metrics=metrics), samples), Logits()
        torch.manual_seed(0)
        options = {"eval_dataloader": DataLoader(samples(), 8), "max_duration": "1ba", "precision": precision}
        state = task.fit(algorithms=methods, callbacks=[watcher], **options).state
        return state.eval_scores, [one.compute() for one in state.train_metrics.values()], watcher.after_the_step

    torch.testing.assert_close(results(ChunkedCrossEntropy()), results(), rtol=tolerance, atol=tolerance)


def test_a_microbatch_without_labels_adds_nothing():
    def some_unlabelled():
        return [one | {"labels": torch.full((10,), -100)} if at % 2 else one for at, one in enumerate(samples())]

    task = Task(lambda: HuggingFaceModel(build()), some_unlabelled)
    chunked = task.fit(exact=True, algorithms=[ChunkedCrossEntropy()], device_train_microbatch_size=1)
    assert_same_weights(chunked, task.fit(exact=True), tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:.*tie:UserWarning")
def test_an_adapter_on_the_output_layer_needs_all_logits_and_is_told_so():
    task = Task(lambda: HuggingFaceModel(build("qwen2"), peft_config={"r": 2, "target_modules": ["lm_head"]}), samples)
    with pytest.warns(NoEffectWarning, match="needs all of the logits"):
        chunked = task.fit(exact=True, algorithms=[ChunkedCrossEntropy()])
    assert_same_weights(chunked, task.fit(exact=True), tolerance=1e-6)
