"""The GLUE tasks, from the benchmark's own TSV files or from the Parquet files of the Hugging Face hub."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from composer_core.loader import BatchLoader
from composer_data_text._decoding import read_text
from composer_data_text._files import Root, existing, not_all_empty, warn
from composer_data_text._tokens import Batch, check_length, load_tokenizer

_LAYOUT = (
    "a folder like MRPC, or the one above it, with train.tsv and dev.tsv or train-*.parquet and validation-*.parquet"
)
_BINARY, _ENTAILMENT = ("0", "1"), ("entailment", "not_entailment")
_SHARD = re.compile(r"(.*?)-\d+(-of-\d+|)(?:-[0-9a-f]+)?")
_Example = tuple[list[str], float]


class _Task(NamedTuple):
    tsv_texts: tuple[int, ...]
    tsv_label: int
    parquet_texts: tuple[str, ...]
    classes: tuple[str, ...]  # none for regression


_PAIR = ("sentence1", "sentence2")
_TASKS = {
    "cola": _Task((3,), 1, ("sentence",), _BINARY),
    "mnli": _Task((8, 9), -1, ("premise", "hypothesis"), ("entailment", "neutral", "contradiction")),
    "mrpc": _Task((3, 4), 0, _PAIR, _BINARY),
    "qnli": _Task((1, 2), 3, ("question", "sentence"), _ENTAILMENT),
    "qqp": _Task((3, 4), 5, ("question1", "question2"), _BINARY),
    "rte": _Task((1, 2), 3, _PAIR, _ENTAILMENT),
    "sst2": _Task((0,), 1, ("sentence",), _BINARY),
    "stsb": _Task((7, 8), 9, _PAIR, ()),
    "wnli": _Task((1, 2), 3, _PAIR, _BINARY),
}


def glue(root: Root, *, split: str, batch_size: int, task: str, tokenizer: Any, max_seq_len: int = 256) -> Sentences:
    """Return a loader of one GLUE task, with the hub's numbering of the classes.

    Args:
        root: The task's folder, or the one above it.
        split: ``'train'``, or ``'test'`` for the development set, since GLUE's test labels are secret. MNLI's is the
            matched one, and it also has ``'mismatched'``.
        batch_size: Examples per batch and rank.
        task: cola, mnli, mrpc, qnli, qqp, rte, sst2, stsb or wnli.
        tokenizer: A transformers tokenizer, its name or its folder.
        max_seq_len: Longer examples are cut to this. A batch is padded only to its own longest.
    """
    check_length(max_seq_len)
    if (name := _plain(task)) not in _TASKS:
        raise ValueError(f"GLUE has no task {task!r}. Choose from {', '.join(_TASKS)}.")
    files = _find(existing(root, _LAYOUT), name, split)
    examples = _examples(not_all_empty(files), name)
    tokenizer = load_tokenizer(tokenizer)
    if tokenizer.pad_token_id is None:
        raise ValueError("GLUE's batches need a padding token. Set tokenizer.pad_token, or use BERT's tokenizer.")
    texts, labels = zip(*examples, strict=True)
    encoded = tokenizer(*map(list, zip(*texts, strict=True)), truncation=True, max_length=max_seq_len)
    return Sentences(dict(encoded), torch.tensor(labels), tokenizer, batch_size, shuffle=split == "train")


class Sentences(BatchLoader):
    """Tokenized examples, each with one label."""

    def __init__(
        self, fields: dict[str, list[list[int]]], labels: Tensor, tokenizer: Any, batch_size: int, shuffle: bool
    ) -> None:
        super().__init__(len(labels), batch_size, shuffle=shuffle)
        self.tokenizer, self._fields, self._labels = tokenizer, fields, labels

    def load(self, indices: Tensor, epoch: int, generator: torch.Generator) -> Batch:
        """Return these examples, padded to the longest."""
        batch = {}
        for name, rows in self._fields.items():
            padding = self.tokenizer.pad_token_id if name == "input_ids" else 0
            chosen = [torch.tensor(rows[index], dtype=torch.long) for index in indices.tolist()]
            batch[name] = pad_sequence(chosen, True, padding, self.tokenizer.padding_side)
        return {**batch, "labels": self._labels[indices]}


def _examples(files: list[Path], task: str) -> list[_Example]:
    """Join a split's files. A form of it (a whole file, or a set of shards) that repeats another is left out."""
    forms: dict[tuple[str, ...], list[_Example]] = {}
    for path in files:
        shard = _SHARD.fullmatch(path.stem)
        examples = (_read_tsv if _is_tsv(path) else _read_parquet)(path, task)
        forms.setdefault(shard.groups() if shard else (path.name,), []).extend(examples)
    distinct = {frozenset((*texts, label) for texts, label in examples): examples for examples in forms.values()}
    distinct = {own: examples for own, examples in distinct.items() if not any(own < other for other in distinct)}
    if len(distinct) < sum(map(bool, forms.values())):
        warn(
            f"{files[0].parent} has the same examples twice among {[path.name for path in files]}. They are read once."
        )
    if not (joined := [example for examples in distinct.values() for example in examples]):
        raise ValueError(f"{files[0]} has no examples. Set root to {_LAYOUT}.")
    return joined


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _is_tsv(path: Path) -> bool:
    return path.suffix.lower() == ".tsv"


def _find(root: Path, task: str, split: str) -> list[Path]:
    endings = dict.fromkeys(("test", "dev", "val", "validation"), "_matched" if task == "mnli" else "")
    endings |= {"mismatched": "_mismatched"} if task == "mnli" else {}
    if split != "train" and split not in endings:
        raise ValueError(f"The splits of {task} are {['train', *endings]}, not {split!r}.")
    stems = ("train",) if split == "train" else (f"dev{endings[split]}", f"validation{endings[split]}")
    folder = next((path for path in sorted(root.glob("*")) if path.is_dir() and _plain(path.name) == task), root)
    for suffix in (".tsv", ".parquet"):
        named = (path for path in sorted(folder.glob("*")) if path.stem.lower().partition("-")[0] in stems)
        if files := [path for path in named if path.suffix.lower() == suffix]:
            return files
    raise FileNotFoundError(f"{folder} has no {stems[0]} file of {task}. Set root to {_LAYOUT}.")


def _read_tsv(path: Path, name: str) -> list[_Example]:
    task, examples, text = _TASKS[name], [], "".join(read_text(path))
    # The files quote nothing, so a CSV reader would join the lines that have a lone quotation mark.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    for number, line in lines[name != "cola" :]:  # CoLA alone has no header
        cells = line.split("\t")
        try:
            label = cells[task.tsv_label].strip()
            value = task.classes.index(label) if task.classes else float(label)
            examples.append(([cells[column] for column in task.tsv_texts], value))
        except (IndexError, ValueError):
            raise ValueError(
                f"{path}, line {number}, is not an example of {name}: it should have text in the tab-separated columns "
                f"{[column + 1 for column in task.tsv_texts]}, and a label that is {task.classes or 'a number'}."
            ) from None
    return examples


def _read_parquet(path: Path, name: str) -> list[_Example]:
    from pyarrow import ArrowException, parquet

    texts = _TASKS[name].parquet_texts
    try:
        return [([row[column] for column in texts], row["label"]) for row in parquet.read_table(path).to_pylist()]
    except (ArrowException, OSError, KeyError) as error:
        raise ValueError(f"{path} is not a Parquet file with {name}'s columns, {[*texts, 'label']}: {error}") from None
