import pytest
import timm
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from composer.algorithms import FeatureCache, FirstTokenOnly
from composer.models import ComposerClassifier, HuggingFaceModel
from composer.testing import Task, algorithm_suite, assert_same_weights
from composer.utils.module_surgery import NoEffectWarning

SIZE = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.3}


def bert(layers=2, **options):
    config = transformers.BertConfig(num_hidden_layers=layers, **SIZE)
    return HuggingFaceModel(transformers.BertForSequenceClassification(config), **options)


def texts():
    rows = zip(torch.randint(20, (24, 10)), torch.arange(10) < torch.randint(2, 11, (24, 1)), strict=True)
    return [{"input_ids": ids, "attention_mask": real.long(), "labels": ids[1] % 2} for ids, real in rows]


def vit(**options):
    network = timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=1, num_heads=2, **options)
    return ComposerClassifier(network, 3, train_metrics=[])


def images():
    return list(zip(torch.rand(24, 3, 8, 8), torch.randint(3, (24,)), strict=True))


def upper_block():
    model = bert()
    model.model.bert.embeddings.requires_grad_(False), model.model.bert.encoder.layer[0].requires_grad_(False)
    return model


test_conformance = algorithm_suite(FirstTokenOnly, task=Task(vit, images))

TASKS = {
    "bert": Task(bert, texts),
    "vit": Task(vit, images),
    "recomputed": Task(lambda: bert(gradient_checkpointing=True), texts),
    "adapters": Task(lambda: bert(peft_config={"r": 2, "target_modules": "all-linear", "task_type": "SEQ_CLS"}), texts),
}


@pytest.mark.filterwarnings("error::composer_core.module_surgery.NoEffectWarning")
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_the_weights_are_those_of_the_whole_model(task):
    assert_same_weights(task.fit(exact=True, algorithms=[FirstTokenOnly()]), task.fit(exact=True), tolerance=1e-9)


def test_over_cached_features_most_of_the_work_goes():
    def flops(*methods):
        trainer = Task(upper_block, texts).trainer(algorithms=[FeatureCache(), *methods], max_duration="8ep")
        with FlopCounterMode(display=False) as counter:
            trainer.fit()
        assert not any("forward" in vars(layer) for layer in trainer.state.model.modules())
        return counter.get_total_flops()

    assert flops(FirstTokenOnly()) < 0.5 * flops()


def test_a_head_that_averages_the_tokens_gets_a_warning():
    with pytest.warns(NoEffectWarning, match="class token"):
        Task(lambda: vit(global_pool="avg"), images).fit(algorithms=[FirstTokenOnly()], max_duration="1ba")
