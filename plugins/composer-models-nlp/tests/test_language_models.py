"""Any hub model, microbatches without padding, activation checkpointing, and checkpoints of an adapter alone."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from composer import Callback
from composer.models import (
    HuggingFaceModel,
    create_language_model,
    write_huggingface_pretrained_from_composer_checkpoint,
)
from composer.testing import Task, assert_same_weights
from composer_core.checkpoint import CheckpointError, read_checkpoint

SIZE = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
KINDS = {
    "CausalLM": ("llama", {"intermediate_size": 8, "tie_word_embeddings": True}),
    "MaskedLM": ("bert", {"intermediate_size": 8, "attention_probs_dropout_prob": 0.0}),
    "Seq2SeqLM": ("t5", {"d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0, "dropout_rate": 0.0}),
}
LORA = {"r": 2, "target_modules": "all-linear"}
STORED = Path(__file__).parent / "stored" / "adapter-v1"


def publish(folder, head="CausalLM", seed=0):
    torch.manual_seed(seed)
    family, settings = KINDS[head]
    config = transformers.AutoConfig.for_model(family, **SIZE, **settings)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    return str(folder)


def collate(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}


def task_of(make):
    return Task(make, lambda: [torch.randint(1, 20, (length,)) for length in range(3, 19)], collate)


class Shapes(Callback):
    def __init__(self):
        self.is_tight = []

    def before_forward(self, state, logger):
        last = state.batch["attention_mask"][:, -1], state.batch["labels"][:, -1] >= 0
        self.is_tight.append(all(column.any() for column in last))


@pytest.mark.parametrize("head", KINDS)
def test_each_kind_of_model_loads_and_its_microbatches_drop_their_padding(head, tmp_path):
    name, shapes = publish(tmp_path, head), Shapes()
    task = task_of(lambda: create_language_model(name))
    split = task.fit(exact=True, max_duration="1ep", device_train_microbatch_size=3, callbacks=[shapes])
    assert split.state.model.model.config.architectures == [type(split.state.model.model).__name__]
    assert shapes.is_tight == [True] * 6
    assert split.state.timestamp.token == sum(range(3, 19))
    assert_same_weights(split, task.fit(exact=True, max_duration="1ep"), tolerance=1e-6)


def test_padding_that_has_labels_stays(tmp_path):
    model, batch = create_language_model(publish(tmp_path)), collate([torch.arange(1, 4), torch.arange(1, 9)])
    batch = {key: one[:1] for key, one in batch.items()}
    assert model.drop_padding(batch)["input_ids"].shape == (1, 3)
    assert model.drop_padding(batch | {"labels": batch["input_ids"]})["input_ids"].shape == (1, 8)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_backward_pass_stops_at_the_lowest_adapter(recompute, tmp_path):
    lora = {"r": 2, "target_modules": ["q_proj"], "layers_to_transform": [1]}
    model = create_language_model(publish(tmp_path), peft_config=lora, gradient_checkpointing=recompute)
    seen = []
    for at, layer in enumerate(model.model.get_base_model().model.layers):
        layer.self_attn.register_forward_hook(
            lambda _, inputs, output, at=at: seen.append((at, output[0].requires_grad))
        )
    model(collate([torch.arange(1, 9)])).loss.backward()
    assert seen == [(0, False), (1, True), (1, True)][: 2 + recompute]


@pytest.fixture
def adapted(tmp_path):
    """The base's folder, a task that adapts it, and the finished run, which saved after each batch."""
    base = publish(tmp_path / "base")
    task = task_of(lambda: create_language_model(base, peft_config=LORA, dtype="bfloat16"))
    return base, task, task.fit(save_folder=tmp_path / "run", save_interval="1ba", precision="amp_bf16")


def test_a_checkpoint_holds_the_adapter_alone_and_resumes_exactly(adapted):
    base, task, run = adapted
    saved = read_checkpoint(run.saved_checkpoints[0])
    assert saved["state"]["model"].keys() == {name for name in run.state.model.state_dict() if "lora_" in name}
    assert saved["pretrained"]["name"] == base
    assert_same_weights(task.fit(load_path=run.saved_checkpoints[0], precision="amp_bf16"), run)


def test_a_model_without_the_pretrained_weights_gets_them_and_so_does_the_export(adapted, tmp_path):
    base, _, run = adapted
    blank = task_of(lambda: create_language_model(base, use_pretrained=False, peft_config=LORA))
    loaded = blank.trainer(load_path=run.saved_checkpoints[-1], load_weights_only=True).state.model
    torch.testing.assert_close(loaded.state_dict(), run.state.model.state_dict(), rtol=0, atol=0, check_dtype=False)
    write_huggingface_pretrained_from_composer_checkpoint(run.saved_checkpoints[-1], tmp_path / "out")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    batch = {"input_ids": torch.arange(9)[None]}
    torch.testing.assert_close(merged(**batch).logits, loaded(batch).logits, rtol=0, atol=2e-3)


def test_another_base_is_refused(adapted, tmp_path):
    base, task, run = adapted
    other = publish(tmp_path / "other", seed=1)
    with pytest.raises(CheckpointError, match="other has other weights"):
        task_of(lambda: create_language_model(other, peft_config=LORA)).trainer(load_path=run.saved_checkpoints[0])
    shutil.rmtree(base)
    publish(base, seed=1)
    with pytest.raises(CheckpointError, match="has changed since"):
        task.trainer(load_path=run.saved_checkpoints[0])


def test_frozen_weights_that_were_changed_are_saved_and_all_are_on_request(tmp_path):
    def make(**options):
        network = transformers.AutoModelForCausalLM.from_pretrained(publish(tmp_path / "base"))
        network.model.norm.weight.data[0] = 2
        return HuggingFaceModel(network, peft_config=LORA, **options)

    def saved(**options):
        task_of(lambda: make(**options)).trainer().save_checkpoint(tmp_path / "saved.pt")
        return {name for name in read_checkpoint(tmp_path / "saved.pt")["state"]["model"] if "lora_" not in name}

    assert saved() == {"model.base_model.model.model.norm.weight"}
    assert saved(should_save_peft_only=False) == {name for name in make().state_dict() if "lora_" not in name}


def test_a_stored_adapter_of_version_1_opens_on_a_copy_of_its_base():
    task = task_of(lambda: create_language_model(str(STORED / "base"), peft_config=LORA))
    model = task.trainer(load_path=STORED / "checkpoint.pt", load_weights_only=True).state.model
    assert model(collate([torch.arange(1, 9)])).loss.item() == pytest.approx(3.009704, abs=1e-5)


def test_half_precision_weights_need_an_adapter(tmp_path):
    with pytest.raises(ValueError, match="rounded away"):
        create_language_model(publish(tmp_path), dtype="bfloat16")
