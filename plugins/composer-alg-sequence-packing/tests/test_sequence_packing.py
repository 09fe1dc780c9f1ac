import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from composer import ComposerModel
from composer.algorithms import SequencePacking
from composer.functional import packed_sequences
from composer.models import HuggingFaceModel
from composer.testing import Task, algorithm_suite, assert_same_weights
from composer.utils.module_surgery import NoEffectWarning

SIZE = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
WIDTH = {"intermediate_size": 16, "initializer_range": 0.3}
DECODER = {**WIDTH, "num_key_value_heads": 1}
MODELS = {
    "gpt2": ("gpt2", "CausalLM", {"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}),
    "llama": ("llama", "CausalLM", DECODER),
    "qwen2": ("qwen2", "CausalLM", DECODER),
    "qwen3": ("qwen3", "CausalLM", {**DECODER, "head_dim": 8}),
    "sliding window": ("mistral", "CausalLM", {**DECODER, "sliding_window": 9}),
    "bert": ("bert", "MaskedLM", WIDTH),
    "roberta, whose positions begin at one": ("roberta", "TokenClassification", {**WIDTH, "num_labels": 20}),
    "classifier": ("bert", "SequenceClassification", {**WIDTH, "num_labels": 20}),
}


def build(family="llama", head="CausalLM", settings=DECODER, **options):
    config = transformers.AutoConfig.for_model(family, **SIZE | settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, **options)


def texts():
    return [torch.randint(1, 20, (length,)) for length in (torch.arange(24) % 9 + 3).tolist()]


def collate(rows, side="right"):
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}


def gradients(network, batch):
    network.zero_grad()
    (loss := network(**batch).loss).backward()
    return loss, {name: one.grad for name, one in network.named_parameters() if one.grad is not None}


def assert_as_padded(network, batch):
    expected = gradients(network, batch)
    with packed_sequences(network, batch):
        torch.testing.assert_close(gradients(network, batch), expected, rtol=1e-5, atol=1e-7)  # they cast to float32


TASK = Task(
    lambda: HuggingFaceModel(
        build(*MODELS["gpt2"][:2], MODELS["gpt2"][2] | {"num_hidden_layers": 1, "attn_pdrop": 0.0})
    ),
    texts,
    collate,
)
test_conformance = algorithm_suite(SequencePacking, task=TASK)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_the_gradients_are_those_of_the_padded_batch(name, kernel):
    torch.manual_seed(0)
    network, batch = build(*MODELS[name], attn_implementation=kernel).double().eval(), collate(texts()[:9])
    assert_as_padded(network, batch | ({"labels": batch["labels"][:, 0]} if name == "classifier" else {}))


@pytest.mark.parametrize("oddity", ["on the left", "with labels", "in the middle", "as long as the pack"])
def test_any_padding_gives_the_same(oddity):
    torch.manual_seed(0)
    batch = collate(texts()[:9], "left" if oddity == "on the left" else "right")
    if oddity == "with labels":
        batch["labels"][::2] = batch["input_ids"][::2]
    elif oddity == "in the middle":
        batch["attention_mask"][:, 1] = 0
    elif oddity == "as long as the pack":
        batch = {key: one[:2, :7] for key, one in batch.items()}
    assert_as_padded(build(*MODELS["gpt2"]).double().eval(), batch)


def test_no_linear_layer_works_on_padding():
    network, batch = build(), collate(texts())
    with packed_sequences(network, batch), torch.profiler.profile(record_shapes=True) as profile:
        network(**batch)
    shapes = {tuple(event.input_shapes[0][:2]) for event in profile.events() if event.name == "aten::linear"}
    assert shapes == {(1, int(batch["attention_mask"].sum()))}


@pytest.mark.parametrize("recompute", [False, True])
def test_lora_trains_to_the_same_weights_in_microbatches(recompute):
    def make():
        lora = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        return HuggingFaceModel(build(), peft_config=lora, gradient_checkpointing=recompute)

    task = Task(make, texts, collate)
    packed = task.fit(exact=True, algorithms=[SequencePacking()], device_train_microbatch_size=3, max_duration="1ep")
    assert_same_weights(packed, task.fit(exact=True, max_duration="1ep"), tolerance=1e-6)


def test_the_model_is_left_as_it_was():
    network = TASK.fit(algorithms=[SequencePacking()], max_duration="1ba").state.model
    assert not any("forward" in vars(layer) for layer in copy.deepcopy(network).modules())
    assert {layer.config._attn_implementation for layer in network.modules() if "config" in vars(layer)} == {"sdpa"}


def leaky():
    """A convolution along the tokens, whose zero weights hide the leak at first."""
    network, mixer = build(), nn.Conv1d(16, 16, 3, padding=1)
    nn.init.zeros_(mixer.weight)
    network.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output + mixer(inputs[0].mT).mT)
    return HuggingFaceModel(network)


class Recurrent(ComposerModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(20, 4), nn.GRU(4, 20, batch_first=True))

    def forward(self, batch):
        return self.layers(batch["input_ids"])[0]

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs.mT, batch["labels"])


class Unmasked(HuggingFaceModel):
    def loss(self, outputs, batch):
        return outputs.logits.square().mean()


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (leaky, "outside of its attention"),
        (Recurrent, "no model of the transformers library"),
        (lambda: Unmasked(build()), "depends on its outputs at the padding"),
        (lambda: HuggingFaceModel(build("mamba", "CausalLM", {})), "no attention that can be replaced"),
        (lambda: HuggingFaceModel(build("t5", "Seq2SeqLM", {"d_ff": 8})), "an encoder and a decoder"),
    ],
)
def test_a_model_that_cannot_keep_samples_apart_is_refused_before_the_first_step(make, why):
    trainer = Task(make, texts, collate).trainer(algorithms=[SequencePacking()])
    with pytest.raises(ValueError, match=why):
        trainer.fit()
    assert trainer.state.timestamp.batch == 0
    assert not SequencePacking.applies_to(trainer.state.model, collate(texts()))


def test_batches_without_a_mask_get_a_warning():
    task = Task(TASK.make_model, texts, lambda rows: dict.fromkeys(["input_ids", "labels"], collate(rows)["input_ids"]))
    with pytest.warns(NoEffectWarning, match="attention_mask"):
        task.fit(algorithms=[SequencePacking()], max_duration="1ba")
