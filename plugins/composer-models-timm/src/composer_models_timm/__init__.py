"""Any image classifier of the timm library."""

import difflib
from typing import Any, cast

import timm

from composer_core.classifier import ComposerClassifier

__all__ = ["composer_timm"]


def composer_timm(
    model_name: str,
    pretrained: bool = False,
    num_classes: int = 1000,
    drop_rate: float = 0.0,
    drop_path_rate: float | None = None,
    drop_block_rate: float | None = None,
    global_pool: str | None = None,
    bn_momentum: float | None = None,
    bn_eps: float | None = None,
    **options: Any,
) -> ComposerClassifier:
    """Return a timm model. A setting left at ``None`` keeps the architecture's own.

    Args:
        model_name: timm's name (``'resnet18'``, ``'resnet18.a1_in1k'``), a repository on the Hugging Face Hub
            (``'timm/resnet18.a1_in1k'``), or ``'local-dir:FOLDER'``.
        pretrained: Load the published weights. Another ``num_classes`` than theirs gets a new last layer. The
            model's ``input_statistics`` are then the mean and deviation that they expect.
        num_classes: The number of logits.
        drop_rate: Dropout before the last layer.
        drop_path_rate: Stochastic depth.
        drop_block_rate: DropBlock.
        global_pool: ``'avg'``, ``'max'``, ``'avgmax'`` or ``'catavgmax'``.
        bn_momentum: BatchNorm's momentum, for the architectures that take it.
        bn_eps: BatchNorm's epsilon, likewise.
        options: More arguments of ``timm.create_model``, such as ``in_chans``.
    """
    if num_classes < 2:
        raise ValueError(f"A classifier needs num_classes of at least 2, not {num_classes!r}.")
    module = timm.create_model(
        _timm_name(model_name),
        pretrained=pretrained,
        num_classes=num_classes,
        drop_rate=drop_rate,
        drop_path_rate=drop_path_rate,
        drop_block_rate=drop_block_rate,
        global_pool=global_pool,
        bn_momentum=bn_momentum,
        bn_eps=bn_eps,
        **options,
    )
    model: Any = ComposerClassifier(module, num_classes)
    expected: Any = module.pretrained_cfg
    if pretrained and "mean" in expected and "std" in expected:
        model.input_statistics = (tuple(expected["mean"]), tuple(expected["std"]))
    return cast(ComposerClassifier, model)


def _timm_name(name: str) -> str:
    if ":" in name:
        return name
    # timm knows its own repositories by heart, so that building one needs no network.
    own = name.removeprefix("timm/")
    tagged = timm.list_pretrained()
    if own in tagged or ("." not in own and timm.is_model(own)):
        return own
    if "/" in name:
        return f"hf-hub:{name}"
    close = difflib.get_close_matches(name.lower(), [*timm.list_models(), *tagged], n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "timm.list_models() has the names."
    raise ValueError(f"timm has no model {name!r}. {advice}")
