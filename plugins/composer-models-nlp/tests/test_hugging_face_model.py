import copy
import functools
import math

import pytest
import torch
import torchmetrics
import transformers
from torch.nn import functional as F

from composer import Trainer
from composer.algorithms import LabelSmoothing
from composer.metrics import BinaryF1Score, LanguageCrossEntropy, LanguagePerplexity, MaskedAccuracy, glue_metrics
from composer.models import (
    HuggingFaceModel,
    create_bert_classification,
    create_bert_mlm,
    create_gpt2,
    write_huggingface_pretrained_from_composer_checkpoint,
)
from composer.testing import model_suite

GPT2 = {"vocab_size": 8, "n_positions": 8, "n_layer": 1, "n_head": 2, "n_embd": 8}
GPT2 |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
BERT = {"vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "intermediate_size": 8}
BERT |= dict.fromkeys(["attention_probs_dropout_prob", "hidden_dropout_prob"], 0.0)
gpt2 = functools.partial(create_gpt2, model_config=GPT2)
classifier = functools.partial(create_bert_classification, model_config=BERT)


def tokens():
    """Rows that score 1, 7, 0 and 3 tokens, as long as the vocabulary so that no shape check can tell the axes."""
    ids = torch.randint(8, (4, 8), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) > torch.tensor([[1], [7], [0], [3]]), -100)}


def sentences(labels=(0, 1, 1, 0)):
    return {**tokens(), "labels": torch.tensor(labels)}


def fit(model, batch, duration="1ba", lr=0.1, **arguments):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    trainer = Trainer(
        model=model, train_dataloader=[batch], max_duration=duration, optimizers=optimizer, device="cpu", **arguments
    )
    trainer.fit()
    return trainer


def exported(trainer, folder):
    write_huggingface_pretrained_from_composer_checkpoint(trainer.saved_checkpoints[-1], folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


test_gpt2_conforms = model_suite(gpt2, tokens)
test_masked_bert_conforms = model_suite(functools.partial(create_bert_mlm, model_config=BERT), tokens)
test_bert_classifier_conforms = model_suite(classifier, sentences)


@pytest.mark.parametrize(
    ("create", "count"),
    [(create_gpt2, 124_439_808), (create_bert_mlm, 109_514_298), (create_bert_classification, 109_483_778)],
)
def test_the_default_models_have_their_published_sizes(create, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in create().parameters()) == count


@pytest.mark.parametrize("size", [1, 3])
def test_microbatches_give_the_gradient_of_the_mean_over_all_scored_tokens(size):
    model, batch = gpt2(), tokens()
    plain = copy.deepcopy(model.model)
    F.cross_entropy(plain(batch["input_ids"]).logits[:, :-1].mT, batch["labels"][:, 1:]).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    fit(model, batch, device_train_microbatch_size=size)
    torch.testing.assert_close(model.model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


def test_evaluation_scores_the_next_token_and_leaves_out_other_fields():
    model, batch = gpt2(), {**tokens(), "source": list("abcd")}
    scores = fit(model, batch, eval_dataloader=[batch]).state.eval_scores["eval"]
    loss = model.model(**tokens()).loss.item()
    assert float(scores["LanguageCrossEntropy"]) == pytest.approx(loss)
    assert float(scores["LanguagePerplexity"]) == pytest.approx(math.exp(loss), rel=1e-5)


def test_an_encoder_decoder_is_scored_without_a_shift():
    config = transformers.T5Config(
        vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = HuggingFaceModel(transformers.T5ForConditionalGeneration(config), None, True, [LanguageCrossEntropy()])
    scores = fit(model, tokens(), eval_dataloader=[tokens()]).state.eval_scores["eval"]
    assert float(scores["LanguageCrossEntropy"]) == pytest.approx(model.eval().model(**tokens()).loss.item())
    assert model.loss_denominator(tokens()) == 15


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BartForCausalLM", {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8}),
        ("XLMWithLMHeadModel", {"emb_dim": 16, "n_layers": 1}),
        ("XLNetLMHeadModel", {"d_model": 16, "n_layer": 1, "d_inner": 8}),
        ("GPT2DoubleHeadsModel", GPT2),
    ],
)
def test_labels_are_shifted_only_if_the_models_own_loss_shifts_them(name, settings):
    cls, batch, metric = getattr(transformers, name), tokens(), LanguageCrossEntropy()
    model = HuggingFaceModel(cls(cls.config_class(**{"vocab_size": 8, **settings}))).eval()
    outputs = model(batch)
    model.update_metric(batch, outputs, metric)
    assert metric.compute().item() == pytest.approx(outputs.loss.item())
    assert model.loss_denominator(batch) == metric.tokens


def test_label_smoothing_of_a_classifier_equals_torchs():
    model, batch = classifier(), sentences()
    torch.nn.init.constant_(model.model.classifier.bias[:1], 3)  # near-equal logits would hide the smoothing
    expected = F.cross_entropy(model(batch).logits, batch["labels"], label_smoothing=0.5)
    trainer = fit(model, batch, algorithms=[LabelSmoothing(0.5, target_key="labels")])
    assert (
        trainer.state.loss.item() == pytest.approx(expected.item(), abs=1e-6) != model.loss(model(batch), batch).item()
    )


def test_labels_that_the_models_own_loss_cannot_see_are_refused():
    with pytest.raises(ValueError, match="cannot be smoothed"):
        fit(gpt2(), tokens(), algorithms=[LabelSmoothing(target_key="labels")])
    model = gpt2()
    with pytest.raises(ValueError, match="cannot be smoothed or mixed"):
        model.loss(model(tokens()), {"labels": tokens()["labels"].flip(0)})


def test_one_label_is_regression():
    model, batch = classifier(num_labels=1), sentences([0.5, 1.0, 2.0, 4.0])
    scores = fit(model, batch, eval_dataloader=[batch]).state.eval_scores["eval"]
    assert float(scores["MeanSquaredError"]) == pytest.approx(model(batch).loss.item())


@pytest.mark.parametrize(("task", "labels"), [("cola", (0, 1, 1, 0)), ("mrpc", (0, 1, 1, 0)), ("stsb", (0.5, 1, 2, 4))])
def test_ready_made_metrics_get_the_logits_and_ones_own_the_whole_output(task, labels):
    class OwnLoss(torchmetrics.MeanMetric):
        def update(self, outputs, labels):
            super().update(outputs.loss)

    inner, batch = classifier(num_labels=1 if task == "stsb" else 2).model, sentences(labels)
    model = HuggingFaceModel(inner, eval_metrics=[*glue_metrics(task), OwnLoss()])
    scores = fit(model, batch, eval_dataloader=[batch]).state.eval_scores["eval"]
    outputs = inner(**batch)
    expected = {type(each).__name__: each(outputs.logits.squeeze(1), batch["labels"]) for each in glue_metrics(task)}
    for name, value in {**expected, "OwnLoss": outputs.loss}.items():
        assert float(scores[name]) == pytest.approx(value.item(), nan_ok=True)


def test_without_bias_the_biases_stay_zero_and_embeddings_take_their_own_spread():
    model = gpt2(bias=False, embedding_std=5.0)
    assert model.model.lm_head.weight.std() > 2 and model.model.transformer.wpe.weight.std() > 2
    fit(model, tokens())
    assert not any(parameter.any() for name, parameter in model.named_parameters() if name.endswith("bias"))


def saved_for_backward(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda nothing: nothing):
        model(tokens())
    return sum(sizes)


def test_gradient_checkpointing_keeps_less_and_changes_no_weight():
    plain, saving = gpt2(), gpt2(gradient_checkpointing=True)
    saving.load_state_dict(plain.state_dict())
    fit(plain, tokens()), fit(saving, tokens())
    kept = [saved_for_backward(model) for model in (saving, plain)]
    assert kept[0] < kept[1]
    torch.testing.assert_close(saving.state_dict(), plain.state_dict())


def test_generate_continues_with_the_likeliest_token():
    model, prompt = gpt2().eval(), tokens()["input_ids"][:, :3]
    likeliest = model({"input_ids": prompt}).logits[:, -1:].argmax(dim=2)
    assert model.generate(prompt, max_new_tokens=1).equal(torch.cat([prompt, likeliest], dim=1))


def test_a_larger_tokenizer_needs_leave_to_add_embeddings(make_tokenizer):
    with pytest.raises(ValueError, match="allow_embedding_resizing"):
        HuggingFaceModel(gpt2().model, make_tokenizer(10))
    model = HuggingFaceModel(gpt2().model, make_tokenizer(10), allow_embedding_resizing=True)
    assert model(tokens()).logits.shape[2] == 10


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": torch.full((1, 4), 9)}, "token 9.*vocab_size is 8"),
        ({"input_ids": torch.ones(1, 9, dtype=torch.long)}, "9 tokens.*8 positions"),
        ({"input_ids": torch.ones(1, 4, dtype=torch.long)}, "Add 'labels'"),
        ((torch.ones(1, 4), torch.ones(1, 4)), "dicts"),
    ],
)
def test_a_batch_that_does_not_fit_is_explained(batch, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(gpt2(), batch)


@pytest.mark.parametrize("labels", [(0, 1, 1, 0), (0.5, 1.0, 2.0, 4.0)])
def test_pretrained_weights_get_a_new_head_but_never_a_new_body(labels, tmp_path):
    old, num_labels = classifier(num_labels=3), 2 if isinstance(labels[0], int) else 1
    fit(old, sentences())  # which records a problem_type
    old.model.save_pretrained(tmp_path)
    new = create_bert_classification(num_labels, True, str(tmp_path))
    torch.testing.assert_close(new.model.bert.state_dict(), old.model.bert.state_dict(), rtol=0, atol=0)
    assert fit(new, sentences(labels)).state.outputs.logits.shape == (4, num_labels)
    with pytest.raises(ValueError, match="model_config changes the shape.*word_embeddings"):
        create_bert_classification(num_labels, True, str(tmp_path), {"vocab_size": 9})


def test_a_misspelt_setting_is_refused():
    with pytest.raises(ValueError, match="'n_layers'.*'n_layer'"):
        create_gpt2(model_config={"n_layers": 1})


def test_a_checkpoint_becomes_a_folder_with_the_same_logits_and_tokenizer(tmp_path, make_tokenizer):
    model = HuggingFaceModel(gpt2().model, make_tokenizer(8))
    opened = exported(fit(model, tokens(), save_folder=tmp_path), tmp_path / "hf")
    assert opened(**tokens()).logits.equal(model(tokens()).logits)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("w3 w5")["input_ids"] == [3, 5]


def test_lora_trains_only_the_adapter_and_is_merged_on_export(tmp_path):
    model = gpt2(peft_config={"task_type": "CAUSAL_LM", "r": 2, "fan_in_fan_out": True})
    before, logits = copy.deepcopy(model.state_dict()), model(tokens()).logits
    opened = exported(fit(model, tokens(), "2ba", lr=30.0, save_folder=tmp_path), tmp_path / "hf")
    assert all(value.equal(before[name]) != ("lora_" in name) for name, value in model.state_dict().items())
    assert not torch.allclose(model(tokens()).logits, logits, atol=1e-4)
    torch.testing.assert_close(opened(**tokens()).logits, model(tokens()).logits)


def test_export_for_inference_gives_the_same_logits(tmp_path):
    model = gpt2()
    fit(model, tokens()).export_for_inference("torch_export", str(tmp_path / "model.pt2"))
    program, ids = torch.export.load(tmp_path / "model.pt2").module(), tokens()["input_ids"]
    torch.testing.assert_close(program({"input_ids": ids, "labels": ids})["logits"], model(tokens()).logits)


def test_distilgpt2_loads_by_name_fine_tunes_and_exports(tmp_path):
    name = "distilbert/distilgpt2"
    try:
        model = create_gpt2(use_pretrained=True, pretrained_model_name=name, tokenizer_name=name)
    except OSError as error:
        pytest.skip(f"needs a network to download {name}: {error}")
    assert sum(parameter.numel() for parameter in model.parameters()) == 81_912_576
    ids = model.tokenizer("To be, or not to be, that is the question", return_tensors="pt")["input_ids"]
    batch = {"input_ids": ids, "labels": ids}
    before = model.eval()(batch).loss.item()
    trainer = fit(model, batch, lr=1e-3, save_folder=tmp_path, save_weights_only=True, seed=17)
    after = model.eval()(batch)
    assert after.loss < before < 6
    assert exported(trainer, tmp_path / "hf")(ids).logits.equal(after.logits)


def test_metrics_match_counts_made_by_hand():
    logits, labels = torch.tensor([[0.0, 1], [0, 1], [1, 0], [0, 1]]), torch.tensor([1, 1, 1, 0])
    assert BinaryF1Score()(logits, labels) == pytest.approx(2 / 3)
    assert MaskedAccuracy()(logits, torch.tensor([1, -100, 1, 0])) == pytest.approx(1 / 3)
    assert LanguagePerplexity()({"logits": torch.zeros(1, 4, 7)}, labels[None]) == pytest.approx(7)
    assert glue_metrics("CoLA")[0](logits, labels) == pytest.approx(-1 / 3)
    with pytest.raises(ValueError, match="no task 'squad'"):
        glue_metrics("squad")
