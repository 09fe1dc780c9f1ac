"""Telling a language model's task from a classifier's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from composer_finetune._columns import holds_classes
from composer_finetune._finding import files_at
from composer_finetune._language.reading import has_dialogue
from composer_finetune._tables import read_in_parts


def is_language_task(config: dict[str, Any], root: Path, label: Sequence[str]) -> bool:
    """Whether the data is plain text, or the model writes text and the data has no column of classes."""
    if "vocab_size" not in config.get("text_config", config):
        return False
    if not (tables := files_at(root)) or tables[0].suffix.lower() == ".txt":
        return bool(files_at(root, [".txt"]))
    kinds = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    if not any(kind.endswith(kinds) for kind in config.get("architectures") or ()):
        return False
    table = next(read_in_parts(next((path for path in tables if "train" in path.stem.lower()), tables[0])))
    named = [name for name in table if not label or name.lower() in map(str.lower, label)]
    classes = {name.lower() for name in named if holds_classes(name, table[name])}
    only_describes_a_dialogue = has_dialogue(table) and not label and classes.isdisjoint(("label", "labels", "target"))
    return not classes or only_describes_a_dialogue
