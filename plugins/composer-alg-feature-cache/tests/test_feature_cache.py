import copy
import warnings

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from composer import Callback, ComposerModel, Trainer
from composer.algorithms import FeatureCache
from composer.testing import Task, algorithm_suite
from composer.utils.module_surgery import NoEffectWarning


class Model(ComposerModel):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, batch):
        if isinstance(batch, dict):
            return self.network(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        outputs = self.network(batch[0])
        return getattr(outputs, "logits", outputs)

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs, batch["labels"] if isinstance(batch, dict) else batch[1])


def frozen_below(network, first_trained):
    """Freeze the parameters that come before the named one, and put the modules that have only those in eval mode."""
    for name, parameter in network.named_parameters():
        if name.startswith(first_trained):
            break
        parameter.requires_grad_(False)
    network.train()
    for module in network.modules():
        if (own := list(module.parameters())) and not any(parameter.requires_grad for parameter in own):
            module.eval()
    return Model(network)


def small():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(64, 3)]
    return frozen_below(nn.Sequential(*layers), "3")


class Images(Dataset):
    def __init__(self, size=8, noise=0.0):
        generator = torch.Generator().manual_seed(0)
        self.pictures, self.noise, self.reads = torch.rand(24, 3, size, size, generator=generator), noise, 0

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        self.reads += 1
        return self.pictures[index] + self.noise * torch.rand(()), index % 3


def texts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 30, (2 + index * 7 % 15,), generator=generator) for index in range(24)]


def collate(rows, side="right"):
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.stack([row[0] % 3 for row in rows])}


class Cuts(Callback):
    def __init__(self):
        self.seen = set()

    def batch_end(self, state, logger):
        self.seen |= {one.cut for one in state.algorithms if isinstance(one, FeatureCache)}


def fit(model, loader, *algorithms, epochs=2, **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    options |= {"max_duration": f"{epochs}ep", "seed": 1, "progress_bar": False, "device": "cpu"}
    Trainer(model=model, train_dataloader=loader, optimizers=optimizer, algorithms=algorithms, **options).fit()
    return model


def assert_alike(one, other, tolerance=1e-5):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


test_conformance = algorithm_suite(
    FeatureCache,
    task=Task(small, lambda: list(zip(torch.rand(24, 3, 8, 8), torch.randint(3, (24,)), strict=True))),
    invalid=[{"views": 0}, {"memory_limit": -1}],
)

BERT = {"vocab_size": 30, "num_labels": 3, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "intermediate_size": 16}
NETWORKS = {
    "resnet": lambda: timm.models.ResNet(timm.models.BasicBlock, [1, 1, 1, 2], num_classes=3, channels=(8, 8, 8, 8)),
    "vit": lambda: timm.models.VisionTransformer(16, 8, num_classes=3, embed_dim=16, depth=3, num_heads=2),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(16, 8, 3, 2, 16, 16, num_classes=3),
    "bert": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**BERT, **NO_DROPOUT)),
    "distilbert": lambda: transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(**BERT, hidden_dim=16, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    ),
}


@pytest.mark.parametrize(
    ("kind", "first_trained", "cut"),
    [
        ("resnet", "layer4", "layer4"),
        ("resnet", "layer4.1.conv2", "layer4.1"),  # the skip connection needs the block's input
        ("resnet", "fc", "fc"),
        ("vit", "blocks.2", "blocks.2"),
        ("torchvision vit", "encoder.layers.encoder_layer_1", "encoder.layers.encoder_layer_1"),
        ("bert", "bert.encoder.layer.2", "bert.encoder.layer.2"),
        ("bert", "classifier", "dropout"),
        ("distilbert", "distilbert.transformer.layer.1", "distilbert.transformer.layer.1"),
    ],
)
def test_it_finds_the_cut_and_trains_as_the_whole_model_does(kind, first_trained, cut):
    torch.manual_seed(0)
    model, cuts = frozen_below(NETWORKS[kind](), first_trained), Cuts()
    loader = DataLoader(texts(), 8, True, collate_fn=collate) if "bert" in kind else DataLoader(Images(16), 8, True)
    cached = fit(model, loader, FeatureCache(), callbacks=[cuts])
    assert cuts.seen == {f"network.{cut}"}
    assert_alike(cached, fit(model, loader), tolerance=1e-4)
    assert not any("forward" in vars(module) for module in cached.modules())


def test_later_epochs_neither_load_samples_nor_run_the_frozen_part():
    def work(epochs):
        model, data, rows = small(), Images(), []
        model.network[0].forward = lambda images, forward=model.network[0].forward: (rows.append(1), forward(images))[1]
        fit(model, DataLoader(data, 8), FeatureCache(), epochs=epochs)
        return data.reads, len(rows)

    assert work(epochs=5) == work(epochs=1)


@pytest.mark.parametrize("of_texts", [False, True])
def test_features_on_disk_give_the_same_bits_and_leave_no_file(tmp_path, of_texts):
    model = frozen_below(NETWORKS["bert"](), "bert.encoder.layer.1") if of_texts else small()
    loader = DataLoader(texts(), 8, collate_fn=collate) if of_texts else DataLoader(Images(), 8)
    on_disk = fit(model, loader, FeatureCache(memory_limit=0, folder=tmp_path / "cache"), precision="amp_bf16")
    assert_alike(on_disk, fit(model, loader, FeatureCache(), precision="amp_bf16"), tolerance=0)
    assert list((tmp_path / "cache").iterdir()) == []


def test_augmented_data_gets_fixed_views_that_a_resumed_run_makes_again(tmp_path):
    class Inputs(Callback):
        def __init__(self):
            self.sums = []

        def before_forward(self, state, logger):
            self.hook = state.model.network[5].register_forward_hook(self.note)

        def note(self, layer, inputs, output):
            self.sums.append(float(output.grad_fn._saved_mat1.sum()))

        def after_forward(self, state, logger):
            self.hook.remove()

    model, loader, inputs = frozen_below(small().network, "5"), DataLoader(Images(noise=1.0), 24), Inputs()
    options = {"epochs": 5, "save_folder": tmp_path}
    unbroken = fit(model, loader, FeatureCache(views=2), callbacks=[inputs], **options)
    assert inputs.sums[0] != inputs.sums[1] and inputs.sums[2:] == inputs.sums[:3]
    resumed = fit(model, loader, FeatureCache(views=2), epochs=5, load_path=tmp_path / "ep3-ba3-rank0.pt")
    assert_alike(resumed, unbroken, tolerance=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers[0].weight.mul_(2),
        lambda layers: layers[0].weight.data.mul_(2),
        lambda layers: layers[1].running_mean.add_(1),
        lambda layers: layers[1].requires_grad_(True),
        lambda layers: layers[3].requires_grad_(False),
    ],
)
def test_a_change_to_the_frozen_part_is_never_hidden(change):
    class Change(Callback):
        @torch.no_grad()
        def epoch_end(self, state, logger):
            change(state.model.network)

    model, loader = small(), DataLoader(Images(), 8, True)
    cached = fit(model, loader, FeatureCache(), callbacks=[Change()], epochs=3)
    assert_alike(cached, fit(model, loader, callbacks=[Change()], epochs=3))


@pytest.mark.parametrize("edit", [lambda images: images.flip(3), lambda images: images.mul_(2)])
def test_a_callback_that_edits_the_inputs_is_refused(edit):
    class Edit(Callback):
        def after_dataloader(self, state, logger):
            state.batch_set_item(0, edit(state.batch[0]))

    with pytest.raises(ValueError, match="never sees the edited inputs"):
        fit(small(), DataLoader(Images(), 8), FeatureCache(), callbacks=[Edit()])


def test_texts_that_are_padded_on_the_left_are_refused():
    model = frozen_below(NETWORKS["bert"](), "classifier")
    with pytest.raises(ValueError, match="padded on the right"):
        fit(model, DataLoader(texts(), 8, collate_fn=lambda rows: collate(rows, "left")), FeatureCache())


def test_a_model_that_reads_its_input_above_the_frozen_part_trains_whole_with_a_warning():
    class Skip(nn.Sequential):
        def forward(self, images):
            return super().forward(images) + images.mean(dim=(2, 3))

    model, loader = Model(Skip(*small().network)), DataLoader(Images(), 8)
    with pytest.warns(NoEffectWarning, match="FeatureCache"):
        assert_alike(fit(model, loader, FeatureCache()), fit(model, loader), tolerance=0)


def test_frozen_batch_norm_in_training_mode_gets_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(small().train(), DataLoader(Images(), 8), FeatureCache())
    assert sum("BatchNorm keeps" in str(one.message) for one in caught) == 1
