"""Fine-tuning a pretrained model: its mode, its head, its adapters and what is exported."""

import copy
import warnings

import peft
import pytest
import torch
import torchmetrics
import transformers
from torch import nn

from composer import Trainer
from composer.metrics import CrossEntropy, LanguageCrossEntropy, MaskedAccuracy
from composer.models import (
    HuggingFaceModel,
    create_bert_classification,
    write_huggingface_pretrained_from_composer_checkpoint,
)

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.randint(2, 8, (4, 5), generator=torch.Generator().manual_seed(0))
TEXT, SENTENCES = {"input_ids": IDS, "labels": IDS}, {"input_ids": IDS, "labels": torch.tensor([0, 1, 1, 0])}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def gpt2():
    sizes = {"vocab_size": 8, "n_positions": 16, "n_layer": 1, "n_head": 2, "n_embd": 8, "initializer_range": 0.5}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))


def bert(kind="ForMaskedLM", **settings):
    return getattr(transformers, f"Bert{kind}")(transformers.BertConfig(**SIZES, **settings))


def t5():
    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **settings)


def injected(net, config, name=None):
    net.add_adapter(config, name)
    return net


def fit(model, batch=TEXT):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = Trainer(
        model=model,
        train_dataloader=[batch],
        max_duration="1ba",
        optimizers=optimizer,
        device="cpu",
        progress_bar=False,
    )
    trainer.fit()
    return trainer


@pytest.mark.parametrize(
    "build",
    [
        lambda net: HuggingFaceModel(net, peft_config=lora("c_attn")),
        lambda net: HuggingFaceModel(peft.get_peft_model(net, lora("c_attn", lora_dropout=0.1))),
        lambda net: HuggingFaceModel(injected(net, lora("c_attn"))),
        lambda net: HuggingFaceModel(
            net, peft_config=peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
    ],
    ids=["peft_config", "get_peft_model", "add_adapter", "prompt"],
)
def test_an_adapter_on_a_model_in_eval_mode_trains_with_dropout(build):
    model = build(gpt2().eval())
    fit(model)
    assert {layer.training for layer in model.modules() if isinstance(layer, nn.Dropout)} == {True}


def test_generate_has_no_dropout_and_leaves_the_mode():
    net = gpt2()
    options = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 10, "pad_token_id": 0}
    expected = copy.deepcopy(net).eval().generate(IDS, **options)
    assert HuggingFaceModel(net).generate(IDS, **options).equal(expected)
    assert all(layer.training for layer in net.modules())


@pytest.mark.parametrize(("labels", "is_new"), [(None, True), (3, True), (2, False)])
def test_only_a_head_that_the_builder_has_drawn_is_trained_beside_an_adapter(labels, is_new, tmp_path):
    saved = bert("Model") if labels is None else bert("ForSequenceClassification", num_labels=labels)
    saved.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="new head.*task_type" if is_new else r"frozen.*modules_to_save=\['classifier"):
        model = create_bert_classification(2, True, str(tmp_path), peft_config=lora("query"))
    before = model.model.classifier.weight.clone()
    fit(model, SENTENCES)
    assert model.model.classifier.weight.equal(before) != is_new


def test_new_weights_that_an_adapter_freezes_warn(make_tokenizer):
    with pytest.warns(UserWarning, match="head of BertForTokenClassification frozen"):
        HuggingFaceModel(injected(bert("ForTokenClassification"), lora("query")))
    with pytest.warns(UserWarning, match="new tokens are frozen"):
        HuggingFaceModel(bert(), make_tokenizer(9), allow_embedding_resizing=True, peft_config=lora("query"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        HuggingFaceModel(bert("ForSequenceClassification"), peft_config=lora("query", task_type="SEQ_CLS"))


@pytest.mark.parametrize("classes", [5, 3], ids=["as_many_as_tokens", "fewer"])
def test_metrics_of_tokens_get_the_classes_on_the_axis_that_each_expects(classes):
    net, labels = bert("ForTokenClassification", num_labels=classes).eval(), IDS % classes
    labels[:, 0] = -100
    accuracy = torchmetrics.classification.MulticlassAccuracy(classes, average="micro", ignore_index=-100)
    metrics = {"plain": accuracy, "composed": accuracy.clone() * 1, "masked": MaskedAccuracy(), "loss": CrossEntropy()}
    metrics["perplexity"] = torchmetrics.text.Perplexity(ignore_index=-100)
    trainer = Trainer(model=HuggingFaceModel(net, eval_metrics=metrics), device="cpu", progress_bar=False)
    trainer.eval([{"input_ids": IDS, "labels": labels}])
    outputs = net(IDS, labels=labels)
    right = (outputs.logits.argmax(-1) == labels)[:, 1:].float().mean().item()
    expected = dict.fromkeys(["plain", "composed", "masked"], right)
    expected |= {"loss": outputs.loss.item(), "perplexity": outputs.loss.exp().item()}
    assert {name: float(one) for name, one in trainer.state.eval_scores["eval"].items()} == pytest.approx(expected)


def second_of_two_adapters():
    model = peft.get_peft_model(gpt2(), lora("c_attn"), adapter_name="first")
    model.add_adapter("second", lora("c_fc"))
    model.set_adapter("second")
    return model


def untied_by_hand():
    net = gpt2()
    net.lm_head = nn.Linear(8, 8, bias=False)
    return net


EXPORTS = {
    "add_adapter": lambda: injected(gpt2(), lora("c_attn"), "mine"),
    "add_adapter with a task": lambda: injected(
        bert("ForSequenceClassification"), lora("query", task_type="SEQ_CLS", modules_to_save=["classifier"])
    ),
    "two adapters": second_of_two_adapters,
    "tied head": lambda: peft.get_peft_model(gpt2(), lora("lm_head")),
    "tied embedding": lambda: peft.get_peft_model(gpt2(), lora("wte")),
    "copied head": lambda: peft.get_peft_model(gpt2(), lora("c_attn", modules_to_save=["lm_head"])),
    "tied head and bias": lambda: peft.get_peft_model(bert(), lora("decoder")),
    "encoder and decoder": lambda: peft.get_peft_model(t5(), lora("lm_head")),
    "untied by hand": untied_by_hand,
}


@pytest.mark.parametrize("case", EXPORTS)
def test_the_exported_folder_gives_the_trained_logits(case, tmp_path):
    net, batch = EXPORTS[case](), SENTENCES if "task" in case else TEXT
    checkpoint = fit(HuggingFaceModel(net), batch).save_checkpoint(tmp_path / "run.pt")
    write_huggingface_pretrained_from_composer_checkpoint(checkpoint, tmp_path / "exported")
    base = net.get_base_model() if isinstance(net, peft.PeftModel) else net
    exported = type(base).from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(exported(**batch).logits, net.eval()(**batch).logits, atol=1e-4, rtol=1e-4)
    if case in ("add_adapter", "two adapters"):
        assert exported.lm_head.weight is exported.transformer.wte.weight


def test_a_checkpoint_that_describes_only_its_one_adapter_is_exported(tmp_path):
    class Release1(HuggingFaceModel):
        def get_metadata(self):
            metadata = super().get_metadata()
            del metadata["huggingface"]["adapters"]
            return metadata

    model = Release1(gpt2(), peft_config=lora("c_attn"))
    write_huggingface_pretrained_from_composer_checkpoint(fit(model).save_checkpoint(tmp_path / "run.pt"), tmp_path)
    exported = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(exported(IDS).logits, model.eval()(TEXT).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learnt_prompt_is_trained_in_microbatches_and_scored_as_by_peft_itself(kind):
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.5))
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = HuggingFaceModel(net, peft_config=config, metrics=[LanguageCrossEntropy()])
    batch = {"input_ids": IDS, "labels": IDS.clone()}
    batch["labels"][:2, 2:] = -100
    (prompt,) = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = prompt - torch.autograd.grad(model.model(**batch).loss, prompt)[0]
    options = {"max_duration": "1ba", "device_train_microbatch_size": 2, "device": "cpu", "progress_bar": False}
    optimizer = torch.optim.SGD([prompt], lr=1)
    trainer = Trainer(model=model, train_dataloader=[batch], eval_dataloader=[batch], optimizers=optimizer, **options)
    trainer.fit()
    torch.testing.assert_close(prompt, expected)
    torch.testing.assert_close(trainer.state.eval_scores["eval"]["LanguageCrossEntropy"], model.model(**batch).loss)


def test_a_token_metric_refuses_logits_for_other_positions_than_the_labels():
    with pytest.raises(ValueError, match="a label for each position"):
        MaskedAccuracy().update(torch.zeros(4, 10, 8), IDS)
