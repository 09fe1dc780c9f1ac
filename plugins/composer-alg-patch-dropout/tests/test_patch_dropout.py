import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.data import DataLoader

from composer.algorithms import FeatureCache, PatchDropout
from composer.functional import drop_patches
from composer.models import ComposerClassifier
from composer.testing import Task, algorithm_suite
from composer.utils.module_surgery import NoEffectWarning


def vit(**options):
    return timm.models.VisionTransformer(16, 4, num_classes=3, embed_dim=8, depth=2, num_heads=2, **options)


def images():
    return list(zip(torch.rand(24, 3, 16, 16), torch.randint(3, (24,)), strict=True))


def task_of(make):
    return Task(lambda: ComposerClassifier(make(), 3, train_metrics=[]), images)


test_conformance = algorithm_suite(PatchDropout, task=task_of(vit), invalid=[{"keep": 0}, {"until": 2}])


def test_the_prefix_stays_and_each_row_keeps_patches_of_its_own_in_order():
    kept = drop_patches(torch.arange(18.0).expand(400, 18)[..., None], keep=0.25, prefix=2)[..., 0]
    assert kept.shape == (400, 6) and (kept[:, :2] == torch.tensor([0, 1])).all() and (kept.diff() > 0).all()
    assert kept[:, 2:].flatten().long().bincount()[2:].sub(100).abs().max() < 35


SIZES = {"image_size": 16, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def widths_seen(make, *algorithms):
    """Return how many tokens the model's last norm gets in each training and evaluation pass."""
    trainer = task_of(make).trainer(algorithms=algorithms, eval_dataloader=DataLoader(images(), 24), max_duration="1ep")
    seen, norm = [], [layer for layer in trainer.state.model.modules() if isinstance(layer, nn.LayerNorm)][-1]
    norm.register_forward_hook(lambda layer, inputs, output: seen.append((layer.training, output.shape[1])))
    trainer.fit()
    assert not any("forward" in vars(layer) for layer in trainer.state.model.modules())
    return [width for is_training, width in seen if is_training], seen[-1][1]


@pytest.mark.parametrize(
    ("make", "prefix"),
    [
        (lambda: vit(reg_tokens=2), 3),
        (lambda: torchvision.models.VisionTransformer(16, 4, 2, 2, 8, 8, num_classes=3), 1),
        (lambda: transformers.Dinov2ForImageClassification(transformers.Dinov2Config(num_labels=3, **SIZES)), 1),
    ],
)
def test_patches_are_dropped_in_training_until_the_last_part(make, prefix):
    assert widths_seen(make, PatchDropout(0.25, until=0.5)) == ([prefix + 4, prefix + 4, prefix + 16], prefix + 16)


def test_patches_are_dropped_from_cached_features():
    def half_frozen():
        network = vit().requires_grad_(False)
        nn.ModuleList([network.blocks[1], network.norm, network.head]).requires_grad_(True)
        return network

    assert widths_seen(half_frozen, PatchDropout(0.5), FeatureCache()) == ([9, 9, 9], 17)


def test_a_transformer_that_needs_its_grid_is_left_alone():
    rotary = {"num_classes": 3, "embed_dim": 8, "depth": 1, "num_heads": 2, "use_rot_pos_emb": True}
    with pytest.warns(NoEffectWarning, match="PatchDropout"):
        task_of(lambda: timm.models.Eva(16, 4, **rotary)).fit(algorithms=[PatchDropout()])
