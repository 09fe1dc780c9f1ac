"""Methods on the bundled GPT-2 and BERT and on Llama, through the Trainer."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional

from composer import functional as CF
from composer.algorithms import (
    EMA,
    Alibi,
    ChunkedCrossEntropy,
    FeatureCache,
    GatedLinearUnits,
    LowPrecisionLayerNorm,
    SequencePacking,
)
from composer.models import (
    HuggingFaceModel,
    create_bert_mlm,
    create_gpt2,
    write_huggingface_pretrained_from_composer_checkpoint,
)
from composer.optim import ScheduleFreeAdamW
from composer.testing import Task, assert_same_weights
from composer.utils.module_surgery import NoEffectWarning
from composer_core.checkpoint import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint's model was built by")
VOCABULARY, POSITIONS = 12, 8


def gpt2(dropout=0.1):
    size = {"n_positions": POSITIONS, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    return create_gpt2(model_config={"vocab_size": VOCABULARY, **size, **rates})


def bert(dropout=0.1):
    size = {"max_position_embeddings": POSITIONS, "hidden_size": 8, "intermediate_size": 16}
    rates = dict.fromkeys(("attention_probs_dropout_prob", "hidden_dropout_prob"), dropout)
    return create_bert_mlm(
        model_config={"vocab_size": VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2, **size, **rates}
    )


def sequences(count, length):
    """Padded sequences. Some are so short that ALiBi cuts rows of nothing but padding from them."""
    mask = torch.arange(length) < torch.randint(3, length + 1, (count, 1))
    tokens = torch.randint(1, VOCABULARY, (count, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def task_of(make_model):
    def samples():
        batch = sequences(16, POSITIONS)
        return [{name: field[row] for name, field in batch.items()} for row in range(16)]

    return Task(make_model, samples)


def methods():
    return [Alibi(3 * POSITIONS, train_sequence_length_scaling=0.5), GatedLinearUnits("silu")]


@pytest.fixture(scope="module", params=[gpt2, bert])
def run(request, tmp_path_factory):
    task, folder = task_of(request.param), tmp_path_factory.mktemp("checkpoints")
    return task, task.fit(algorithms=methods(), save_folder=folder, save_interval="1ba")


def test_every_new_weight_is_trained(run):
    task, trained = run
    before = dict(task.trainer(algorithms=methods()).state.model.named_parameters())
    after = dict(trained.state.model.named_parameters())
    gates = [name for name in after if "gated_layer" in name]
    assert len(gates) == 2
    assert not any(torch.equal(before[name], after[name]) for name in gates)
    assert not any("wpe" in name or "position_embeddings" in name for name in after)
    assert all(parameter.isfinite().all() for parameter in after.values())


@pytest.mark.parametrize("make_methods", [methods, list], ids=["named again", "from the checkpoint"])
def test_a_run_resumes_exactly(run, make_methods):
    task, unbroken = run
    assert_same_weights(task.fit(algorithms=make_methods(), load_path=unbroken.saved_checkpoints[0]), unbroken)


def test_a_loaded_model_is_scored_on_sequences_longer_than_its_position_table(run):
    task, trained = run
    batch = sequences(4, 3 * POSITIONS)
    loaded = task.trainer(load_path=trained.saved_checkpoints[-1])
    loaded.eval([batch])

    model = trained.state.model
    logits, labels = model.eval()(batch).logits, batch["labels"]
    if model.shift_labels:
        logits, labels = logits[:, :-1], labels[:, 1:]
    score = loaded.state.eval_metrics["eval"]["LanguageCrossEntropy"].compute()
    torch.testing.assert_close(score, functional.cross_entropy(logits.transpose(1, 2), labels), check_dtype=False)


@pytest.mark.parametrize("make_model", [gpt2, bert])
def test_microbatches_of_nothing_but_padding_change_nothing(make_model):
    task = task_of(lambda: make_model(dropout=0.0))
    whole, split = (
        task.fit(algorithms=methods(), exact=True, max_duration="1ba", device_train_microbatch_size=size)
        for size in (None, 1)
    )
    assert_same_weights(whole, split, tolerance=1e-6)


def assert_exports_what_it_predicts(trainer, folder):
    batch = sequences(4, POSITIONS)
    write_huggingface_pretrained_from_composer_checkpoint(folder / "latest-rank0.pt", folder / "exported")
    opened = type(trainer.state.model.model).from_pretrained(folder / "exported")
    torch.testing.assert_close(opened(**batch).logits, trainer.predict([batch])[0].logits)


def gpt2_tied_behind_its_configuration():
    model = gpt2()
    model.config.tie_word_embeddings = False
    return model


@pytest.mark.parametrize("make_model", [gpt2, bert, gpt2_tied_behind_its_configuration])
def test_the_exported_folder_has_the_average_of_tied_weights(make_model, tmp_path):
    assert_exports_what_it_predicts(task_of(make_model).fit(algorithms=EMA("4ba"), save_folder=tmp_path), tmp_path)


def test_the_average_is_exported_where_gathering_shards_left_two_copies_of_a_tied_weight(tmp_path):
    trainer = task_of(gpt2).fit(algorithms=EMA("4ba"), save_folder=tmp_path)
    contents = read_checkpoint(tmp_path / "latest-rank0.pt")
    contents["state"]["model"] = {name: value.clone() for name, value in contents["state"]["model"].items()}
    write_checkpoint(contents, tmp_path / "gathered" / "latest-rank0.pt")
    assert_exports_what_it_predicts(trainer, tmp_path / "gathered")


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_exported_folder_has_the_schedule_free_average(weights_only, tmp_path):
    model = gpt2()
    optimizer = ScheduleFreeAdamW(model.parameters(), 0.05)
    trainer = task_of(lambda: model).fit(optimizers=optimizer, save_folder=tmp_path, save_weights_only=weights_only)
    assert_exports_what_it_predicts(trainer, tmp_path)


def test_exporting_warns_if_the_schedule_free_average_is_missing(tmp_path):
    model, ignored = gpt2(), ["state/optimizers/*/average"]
    trainer = task_of(lambda: model).fit(
        optimizers=ScheduleFreeAdamW(model.parameters()), save_folder=tmp_path, save_ignore_keys=ignored
    )
    with pytest.warns(UserWarning, match="lacks the average of ScheduleFreeAdamW"):
        write_huggingface_pretrained_from_composer_checkpoint(trainer.saved_checkpoints[-1], tmp_path / "exported")


@pytest.mark.parametrize(("make_model", "layer"), [(gpt2, "c_fc"), (bert, "intermediate.dense")])
def test_gated_linear_units_refuse_to_delete_an_adapter(make_model, layer):
    model = peft.get_peft_model(
        make_model().model, peft.LoraConfig(target_modules=[layer], fan_in_fan_out=make_model is gpt2)
    )
    with pytest.raises(ValueError, match=f"adapter of .*{layer}.*before"):
        CF.apply_gated_linear_units(model)


def llama():
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return HuggingFaceModel(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **size)))


@pytest.mark.filterwarnings("error::composer_core.module_surgery.NoEffectWarning")
@pytest.mark.parametrize("method", [Alibi(POSITIONS), GatedLinearUnits(), LowPrecisionLayerNorm()])
def test_a_method_for_other_layers_says_that_it_does_not_apply_to_llama(method):
    with pytest.raises((NoEffectWarning, ValueError), match=f"(?i){type(method).__name__}"):
        task_of(llama).trainer(algorithms=[method], precision="amp_bf16")


def test_packing_and_the_chunked_loss_train_an_upper_block_on_cached_features():
    def make():
        model = llama().requires_grad_(False)
        model.model.model.layers[1].requires_grad_(True)
        return model

    task, methods = task_of(make), [SequencePacking(), ChunkedCrossEntropy(), FeatureCache()]
    assert_same_weights(task.fit(exact=True, algorithms=methods), task.fit(exact=True), tolerance=1e-6)
