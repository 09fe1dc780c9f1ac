"""Telling from a name which library has the model. Only that library is imported."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from composer_finetune._sources.base import Source

_KINDS = "timm/NAME, torchvision/NAME, a repository on the Hugging Face Hub, or a folder with a config.json"


def open_source(name: str, size: int | None = None) -> Source:
    """Return a pretrained model by name. ``size`` is the side of its images, or the most tokens of a text."""
    if size is not None and not 4 <= size <= 16_384:
        raise ValueError(f"The size is from 4 to 16,384 pixels or tokens, not {size}.")
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return _by_config(str(folder), json.loads((folder / "config.json").read_bytes()), size, folder)
    if (folder / "adapter_config.json").is_file():
        raise ValueError(f"{name} holds an adapter alone. Merge it first, with composer export --format huggingface.")
    if name.startswith("torchvision/"):
        return _by_config(name, {"torchvision": name.removeprefix("torchvision/")}, size)
    if name.startswith("timm/") or re.fullmatch(r"[a-z0-9_]+(\.[\w-]+)?", name):
        from composer_finetune._sources import from_timm

        if config := from_timm.config_of(name.removeprefix("timm/")):
            return from_timm.Timm(name.removeprefix("timm/"), config, size)
    return _by_config(name, _hub_config(name), size)


def full_name(name: str) -> str:
    """Return a hub name as it is, and a folder as an absolute path."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def transformers_config(name: str) -> dict[str, Any]:
    """Return a model's ``config.json``, or nothing for a name that is torchvision's or timm's."""
    if (path := Path(name).expanduser() / "config.json").is_file():
        return dict(json.loads(path.read_bytes()))
    if name.startswith(("torchvision/", "timm/")):
        return {}
    try:
        return _hub_config(name)
    except ValueError:  # open_source has more places to look, and says what is wrong
        return {}


def _hub_config(name: str) -> dict[str, Any]:
    import huggingface_hub

    try:
        return dict(json.loads(Path(huggingface_hub.hf_hub_download(name, "config.json")).read_bytes()))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"There is no model {name!r} ({reason}). A model is {_KINDS}.") from error


def _by_config(name: str, config: dict[str, Any], size: int | None, folder: Path | None = None) -> Source:
    if "torchvision" in config:
        from composer_finetune._sources.from_torchvision import Torchvision

        return Torchvision(config, size, folder)
    if "pretrained_cfg" in config:
        from composer_finetune._sources.from_timm import Timm

        return Timm(f"local-dir:{name}" if folder else f"hf-hub:{name}", config, size)
    from composer_finetune._sources.from_transformers import open_transformers

    return open_transformers(name, config, size)
