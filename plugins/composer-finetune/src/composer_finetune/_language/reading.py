"""Reading chats, prompts with their answers, and plain text, a part at a time."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from composer_finetune import _columns
from composer_finetune._finding import WITHOUT_SPLIT, by_split, files_at, first_row, note, row_splits, split_named
from composer_finetune._tables import READ_WHOLE, SUFFIXES, Table, read_in_parts, read_text

Chat = list[dict[str, Any]]
_CHATS = ("messages", "conversations", "conversation", "chat")
_PROMPTS = ("instruction", "prompt", "question", "problem", "source")
_ANSWERS = ("completion", "response", "answer", "output", "solution", "target", "summary")
_SYSTEM, _CONTEXT = ("system", "system_prompt"), ("input", "context")
_TEXTS = ("text", "content", "document")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_CHARACTERS_AT_ONCE = 2**20


class Record(NamedTuple):
    """A chat whose answers begin at the message ``first_answer``, or a text, or what is wrong with the row."""

    split: str
    name: str
    chat: Chat | None = None
    first_answer: int = 0
    text: str = ""
    fault: str | None = None


@dataclass(frozen=True)
class Layout:
    """The files by split, and the columns that are read.

    Attributes:
        form: ``'chats'``, ``'pairs'`` of a prompt and its answer, or plain ``'texts'``.
        unused: What was found and is not read, as lines for the user.
    """

    files: tuple[tuple[str, Path], ...]
    form: str
    input: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    def records(self) -> Iterator[Record]:
        for split, path in self.files:
            yield from _pieces(split, path) if _is_plain(path) else self._rows(split, path)

    def _rows(self, split: str, path: Path) -> Iterator[Record]:
        number = first_row(path)
        for table in read_in_parts(path):
            if split == "test" and self.label and not any(table.get(self.label[0], ())):
                yield Record(split, path.name, fault="test table without answers")
                return
            columns = [
                table[name] for name in _columns.named(table, self.input + self.label, path, "--input or --label")
            ]
            for side, *cells in zip(row_splits(table, split), *columns, strict=True):
                yield self._record(Record(side, f"{path.name} row {number}"), cells)
                number += 1

    def _record(self, blank: Record, cells: list[str]) -> Record:
        if not any(cells[: len(self.input)]):
            return blank._replace(fault="without an input")
        if self.form == "texts":
            return blank._replace(text="\n\n".join(filter(None, cells)))
        try:
            asked = chat_of(dict(zip(self.input, cells, strict=False)), must_be_chat=self.form == "chats")
            answer = (_messages(cells[-1]) or [{"role": "assistant", "content": cells[-1]}]) if self.label else []
        except ValueError:
            return blank._replace(fault="that are not lists of messages with a role and a content")
        if any(one["role"] == "user" and not one["content"] for one in asked):
            return blank._replace(fault="without an input")
        chat, first = asked + answer, len(asked) if answer else 0
        while len(chat) > first and not _is_answer(chat[-1]):
            chat.pop()
        return blank._replace(chat=chat, first_answer=first, fault=None if len(chat) > first else "without an answer")


def is_scored(message: dict[str, Any]) -> bool:
    """Whether a turn is the assistant's. OpenAI's format gives one that should not be learnt a weight of 0."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _is_answer(message: dict[str, Any]) -> bool:
    return is_scored(message) and bool(message["content"] or message.get("tool_calls"))


def chat_of(row: Mapping[str, str], must_be_chat: bool = False) -> Chat:
    """Return the messages in a cell, or else the cells as one message from the user. A system prompt comes first."""
    system = [{"role": "system", "content": cell} for name, cell in row.items() if cell and name.lower() in _SYSTEM]
    cells = [cell for name, cell in row.items() if name.lower() not in _SYSTEM] or [""]
    if messages := _messages(cells[0]):
        return system + messages
    if must_be_chat:
        raise ValueError(f"{cells[0][:80]!r} is not a list of messages.")
    return [*system, {"role": "user", "content": "\n\n".join(filter(None, cells))}]


def _messages(cell: str) -> Chat | None:
    try:
        items = json.loads(cell) if cell.startswith("[") else None
    except ValueError:
        return None
    if not items or not all(isinstance(one, dict) and (one.get("role") or one.get("from")) for one in items):
        return None
    if not any("content" in one or "value" in one for one in items):
        return None
    return [_message({key: value for key, value in one.items() if value is not None}) for one in items]


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT has ``from`` and ``value``, and OpenAI's format may have a list of parts as the content."""
    role, content = (
        str(fields.pop("from", None) or fields["role"]).strip().lower(),
        fields.pop("value", fields.get("content", "")),
    )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("A message has a part that is not text.")
        content = "".join(part["text"] for part in content)
    content = unicodedata.normalize("NFC", str(content).replace("\r\n", "\n"))
    return {**fields, "role": _ROLES.get(role, role), "content": content}


def _is_plain(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _pieces(split: str, path: Path) -> Iterator[Record]:
    if path.stat().st_size <= READ_WHOLE:
        text = unicodedata.normalize("NFC", read_text(path)).rstrip()
        for first in range(0, len(text), _CHARACTERS_AT_ONCE):
            yield Record(split, path.name, text=text[first : first + _CHARACTERS_AT_ONCE])
        return
    with path.open(encoding="utf-8-sig") as file:
        try:
            while text := file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE):
                yield Record(split, path.name, text=unicodedata.normalize("NFC", text))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8, which a file this large must be. Save it as that.") from None


def find_layout(root: Path, input: Sequence[str], label: Sequence[str], usual: Any = ((), ())) -> Layout:
    """Return how to read a file or a folder. The ``usual`` columns are taken if they exist."""
    if not (paths := files_at(root) or files_at(root, [".txt"])):
        raise ValueError(f"{root} has no table ({', '.join(SUFFIXES)}) and no .txt file.")
    if _is_plain(paths[0]):
        if input or label:
            raise ValueError(f"--input and --label name columns, and {root} is plain text.")
        are_splits = any(split_named(path.stem) == "train" for path in paths)
        return Layout(tuple(((are_splits and split_named(path.stem)) or "train", path) for path in paths), "texts")
    if len(label) > 1:
        raise ValueError("For a language model, --label is the one column of the answers.")
    files = tuple(by_split(paths))
    path, table = files[0][1], next(read_in_parts(files[0][1]))
    if not (input or label) and {*usual[0], *usual[1]} <= table.keys():
        input, label = usual
    input, label = _columns.named(table, input, path, "--input"), _columns.named(table, label, path, "--label")
    if not (input and label):
        input, label = _infer(table, input, label, path)
    is_chat = input[-1].lower() in _CHATS or any(map(_messages, table[input[-1]][:1]))
    unused = {
        "columns": [name for name in _columns.informative(table) if name not in (*input, *label)],
        WITHOUT_SPLIT: [one.name for one in paths if one not in [read for _, read in files]],
    }
    notes = tuple(note(kind, names, len(names)) for kind, names in unused.items() if names)
    return Layout(files, "pairs" if label else "chats" if is_chat else "texts", tuple(input), tuple(label), notes)


def has_dialogue(table: Table) -> bool:
    """Whether the headings name chats, or prompts and their answers."""
    return bool(_named(table, (*_CHATS, "completion")) or (_named(table, _PROMPTS) and _named(table, _ANSWERS)))


def prompt_columns(table: Table, path: Path) -> list[str]:
    """Return the columns of the prompts, in a table that need not have answers."""
    if chats := _named(table, _CHATS):
        return [*_named(table, _SYSTEM), chats[0]]
    prompts = _named(table, _PROMPTS)[:1] + _named(table, _CONTEXT) or _named(table, _TEXTS)[:1]
    return _named(table, _SYSTEM) + prompts if prompts else _columns.text_columns(table, (), path)


def _named(names: Iterable[str], usual: Sequence[str]) -> list[str]:
    return [name for wanted in usual for name in names if name.lower() == wanted]


def _infer(table: Table, input: list[str], label: list[str], path: Path) -> tuple[list[str], list[str]]:
    others = [name for name in _columns.informative(table) if name not in (*input, *label)]
    answers, system = label or _named(others, _ANSWERS), _named(others, _SYSTEM)
    if input:
        return input, answers if len(answers) == 1 else []
    if chats := not label and _named(others, _CHATS):
        return [*system, chats[0]], []
    prompts, context = _named(others, _PROMPTS), _named(others, _CONTEXT)
    if not prompts and not context:
        prompts = [name for name in others if name not in (*answers, *system)]
    if len(answers) == 1 and len(prompts or context) == 1:
        return system + prompts + context, answers
    if not answers and (len(others) == 1 or len(_named(others, _TEXTS)) == 1):
        return _named(others, _TEXTS) or others, []
    raise _columns.unclear("prompt, and which the answer" if not label else "prompt", table, path)
