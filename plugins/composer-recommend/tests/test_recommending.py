import copy
import random

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import composer
from composer import Trainer
from composer.models import ComposerClassifier, HuggingFaceModel
from composer_recipes import load_recipe, model_and_loader
from composer_recommend import recommend_recipe
from composer_recommend._command import main


def classifier(*layers, **options):
    return ComposerClassifier(nn.Sequential(*layers), train_metrics=[], val_metrics=[], **options)


def convnet(*head, **options):
    widths = [(3, 16), (16, 16), (16, 16), (16, 16)]
    layers = [one for a, b in widths for one in (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())]
    return classifier(*layers, *(head or (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))), **options)


def images(count=256, **options):
    pictures = torch.randn(64, 3, 12, 12).repeat(count // 64, 1, 1, 1)
    return DataLoader(TensorDataset(pictures, torch.arange(count) % 4), 16, **options or {"shuffle": True})


def mlp(outputs=3, **options):
    hidden = [nn.Linear(32, 32), nn.ReLU(), nn.Dropout(0.1)]
    return classifier(nn.Linear(2, 32), nn.ReLU(), *hidden, nn.Linear(32, outputs), **options)


def sectors(count=2560):
    points = torch.randn(count, 2)
    return DataLoader(TensorDataset(points, ((points[:, 1].atan2(points[:, 0]) + 3.15) / 2.1).long()), 128, True)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=32, n_layer=2, n_head=2, bos_token_id=None, eos_token_id=None
    )
    return HuggingFaceModel(transformers.GPT2LMHeadModel(config))


def texts():
    return DataLoader([{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (64, 16))], 16)


def padded_texts():
    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}

    return DataLoader([torch.randint(1, 20, (4 + at % 12,)) for at in range(64)], 16, collate_fn=collate)


def methods_of(plan):
    return {type(one).__name__ for one in (*plan["optimizers"], *plan.get("algorithms", ()))}


def fit(model, loader, plan, **arguments):
    trainer = Trainer(model=model, train_dataloader=loader, progress_bar=False, **{**plan, **arguments})
    trainer.fit()
    return trainer


class FlattenByView(nn.Module):
    def forward(self, maps):
        return maps.view(len(maps), -1)


def test_a_plan_learns_the_task_from_half_of_the_samples_and_says_why():
    model, loader = mlp(), sectors()
    plan = composer.recommend(model, loader, max_duration="10ep")
    assert fit(model, loader, plan).state.timestamp.sample == 12_800
    points, labels = loader.dataset.tensors
    assert (model.eval().module(points).argmax(dim=1) == labels).float().mean() > 0.95
    assert all(key in str(plan) for key in plan.settings)
    assert "Muon, which needs fewer steps" in str(plan)


@pytest.mark.parametrize(
    ("make", "data"), [(convnet, images), (gpt2, texts), (lambda: classifier(nn.Linear(2, 3)), sectors)]
)
def test_planning_changes_neither_the_model_nor_the_random_state_and_is_repeatable(make, data):
    model, loader = make(), data()
    loader.generator = own = torch.Generator()

    def everything():
        tensors = [*model.state_dict().values(), torch.get_rng_state(), own.get_state()]
        layers = [(layer.training, len(layer._forward_hooks)) for layer in model.modules()]
        return [one.tolist() for one in tensors], [one.stride() for one in tensors], layers, random.getstate()

    before, plan = everything(), composer.recommend(model, loader, "2000ba")
    assert everything() == before
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.manual_seed(5)
    assert composer.recommend(model, loader, "2000ba").settings == plan.settings


FOR_IMAGES = {"Muon", "ChannelsLast", "LabelSmoothing", "ProgressiveResizing", "BatchMerging"}
CASES = {
    "any size": (convnet, images, FOR_IMAGES),
    "one size": (lambda: convnet(nn.Flatten(), nn.Linear(2304, 4)), images, FOR_IMAGES - {"ProgressiveResizing"}),
    "view": (
        lambda: convnet(FlattenByView(), nn.Linear(2304, 4)),
        images,
        FOR_IMAGES - {"ProgressiveResizing", "ChannelsLast"},
    ),
    "own loss": (lambda: convnet(loss_fn=nn.MultiMarginLoss()), images, FOR_IMAGES - {"LabelSmoothing"}),
    "own sampler": (
        convnet,
        lambda: images(sampler=WeightedRandomSampler(torch.ones(256), 256)),
        FOR_IMAGES - {"BatchMerging"},
    ),
    "a list": (convnet, lambda: list(images()), FOR_IMAGES - {"BatchMerging"}),
    "many samples": (convnet, lambda: images(20_480), FOR_IMAGES | {"ImportanceSampling"}),
    "view in the loss": (
        lambda: convnet(nn.Conv2d(16, 4, 1), loss_fn=lambda maps, _: maps.view(-1).square().mean()),
        images,
        {"Muon", "BatchMerging", "ProgressiveResizing"},
    ),
    "sparse": (
        lambda: classifier(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 2)),
        lambda: [(torch.randint(9, (8, 3)), torch.arange(8) % 2)] * 8,
        {"Adagrad"},
    ),
    "padded": (gpt2, padded_texts, {"Muon", "ModernTransformer", "BatchMerging", "LengthGrouping"}),
    "gpt2": (gpt2, texts, {"Muon", "ModernTransformer", "BatchMerging"}),
}


@pytest.mark.filterwarnings("error", "ignore:.*[Ss]parse")
@pytest.mark.parametrize(("make", "data", "expected"), CASES.values(), ids=CASES)
def test_a_plan_holds_what_the_model_and_data_can_take_and_trains(make, data, expected):
    model, loader = make(), data()
    plan = composer.recommend(model, loader, "4000ba")
    assert methods_of(plan) - {"MatmulAttention"} == expected  # that one depends on the processor
    assert fit(model, loader, plan, max_duration="4ba").state.loss.isfinite()


def test_where_nothing_is_known_to_help_the_plan_is_plain_and_says_so():
    plan = composer.recommend(classifier(nn.Linear(2, 2)), [(torch.randn(8, 2), torch.arange(8) % 2)] * 10, "100ep")
    assert (methods_of(plan), plan["max_duration"]) == ({"AdamW"}, "100ep")
    assert "nothing is known" in str(plan)
    assert "range test of 30 steps" in str(plan)


def test_trained_weights_are_recognised_and_get_no_method_for_new_ones():
    model, loader = mlp(), sectors()
    fit(model, loader, {"optimizers": torch.optim.AdamW(model.parameters(), 0.01), "max_duration": "5ep"})
    assert "A pretrained model" in str(plan := composer.recommend(model, loader, "20ep"))
    assert "Muon" not in methods_of(plan)
    assert "Muon" in methods_of(composer.recommend(model, loader, "20ep", pretrained=False))


def test_a_transformer_that_has_trained_at_all_is_not_rebuilt():
    fit(model := gpt2(), texts(), {"optimizers": torch.optim.AdamW(model.parameters(), 1e-4), "max_duration": "2ba"})
    assert "ModernTransformer" not in methods_of(composer.recommend(model, texts(), "300ba"))


def test_a_new_head_on_a_frozen_network_gets_the_rate_of_new_layers():
    model = mlp()
    model.module[:-1].requires_grad_(False)
    assert composer.recommend(model, sectors(), "1ep", pretrained=True).settings["optimizer.AdamW"]["lr"] == 2e-3


def test_a_stream_of_unknown_length_trains_for_its_epochs():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(sectors(32).dataset)

    model, loader = mlp(), DataLoader(Stream(), 8)
    assert fit(model, loader, composer.recommend(model, loader, "3ep")).state.timestamp.sample == 96


@pytest.mark.parametrize(
    ("key", "value", "batches"), [("train_subset_num_batches", 2, 4), ("scale_schedule_ratio", 0.5, None)]
)
def test_what_shortens_a_recipe_shortens_its_plan(key, value, batches):
    recipe = load_recipe("sample_sgd").override({"trainer.max_duration": "2ep", f"trainer.{key}": value})
    planned, _ = recommend_recipe(recipe)
    assert planned.get("trainer.max_duration") == f"{batches or len(model_and_loader(recipe)[1])}ba"
    assert planned.get("trainer.scale_schedule_ratio") is None


def test_a_pretrained_network_trains_its_upper_half_and_keeps_a_users_own_freezing():
    model, loader = convnet(), images(64)
    first = model.module[0].weight.detach().clone()
    fit(model, loader, plan := composer.recommend(model, loader, "2ep", pretrained=True))
    assert {"GradualUnfreezing", "FeatureCache"} <= methods_of(plan)
    assert torch.equal(model.module[0].weight, first)
    model.module[0].requires_grad_(False)
    assert "GradualUnfreezing" not in methods_of(composer.recommend(model, loader, "2ep", pretrained=True))


def test_a_third_partys_rule_takes_part_and_settings_have_the_last_word(install_plugin):
    rule = "from composer_core.advice import Advice\n"
    rule += "def rule(situation): return [Advice('Ours.', {'algorithms.MixUp': {'alpha': 0.3}}, length=0.8)]"
    install_plugin("acme-rule", rule, hooks={"recommend": "rule"})
    plan = composer.recommend(
        mlp(), sectors(), "10ep", settings={"optimizer.lr": 0.5, "algorithms.LabelSmoothing": None}
    )
    assert methods_of(plan) == {"Muon", "MixUp"}
    assert (plan["max_duration"], plan["optimizers"][0].defaults["lr"]) == ("10240sp", 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Linear(2, 3)}, "ComposerClassifier"),
        ({"model": classifier(nn.LazyLinear(3), num_classes=3)}, "Run one batch"),
        ({"train_dataloader": []}, "gives no batch"),
        ({"train_dataloader": iter([(torch.randn(2, 2), torch.arange(2))])}, "only once"),
        ({"max_duration": "0.5dur"}, "such as '5ep'"),
        ({"settings": {"data.batch_size": 8}}, "no 'data.batch_size'"),
    ],
)
def test_bad_input_is_refused_with_the_cure(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        composer.recommend(**{"model": mlp(), "train_dataloader": sectors(), "max_duration": "1ep", **change})


def test_the_range_test_stops_where_gradient_descent_is_known_to_diverge(tmp_path):
    """On a quadratic of curvature 8, gradient descent diverges above a rate of 2 / 8."""
    model = classifier(nn.Linear(1, 1, bias=False), loss_fn=F.mse_loss)
    batches, before = [(torch.full((4, 1), 2.0), torch.full((4, 1), 9.0))], copy.deepcopy(model.state_dict())
    sgd = lambda copied: torch.optim.SGD(copied.parameters())  # noqa: E731
    test = composer.find_learning_rate(model, batches, optimizer=sgd, lowest=1e-2, highest=10, steps=20)
    assert test.suggestion < 0.25 < test.rates[-1] < 10
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    test.plot(tmp_path / "rates.png")
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_writes_a_recipe_with_its_reasons_and_overwrites_nothing(tmp_path):
    arguments = ["sample_sgd", "--set", "trainer.max_duration=400ba", "--output", str(path := tmp_path / "fast.toml")]
    main(arguments)
    recipe, start = load_recipe(path), load_recipe("sample_sgd")
    assert list(recipe.tables["optimizer"]) == ["Muon"]
    assert recipe.get("trainer.max_duration") == f"{200 * start.get('data.batch_size')}sp"
    assert recipe.tables["model"] == start.tables["model"]
    assert "# Muon, which" in path.read_text()
    with pytest.raises(FileExistsError):
        main(arguments)
