"""From chats and texts to tokens. A token that is read but not scored is stored as its complement, ``~id``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jinja2
import transformers

from composer_finetune._language.reading import Chat, is_scored
from composer_finetune._sources.from_transformers import quiet
from composer_models_nlp import language_model_kind

_MOST_TOKENS = 1024
_MARK = "\ue000"  # for private use, so no answer begins or ends with it
_PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Tokenizing:
    """A language model's tokenizer and template.

    Attributes:
        kind: ``'causal'``, ``'masked'`` or ``'seq2seq'``.
        size: The most tokens of a sample.
        positions: The most that the model takes.
    """

    def __init__(self, name: str, size: int | None = None, tokenizer: str | None = None) -> None:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(name)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(tokenizer or name)
        self.kind, own = language_model_kind(config), self.tokenizer
        self.positions = getattr(config.get_text_config(), "max_position_embeddings", None) or own.model_max_length
        self.positions = min(self.positions, own.model_max_length) if self.kind == "masked" else self.positions
        if size is not None and not 4 <= size <= self.positions:
            raise ValueError(
                f"--size is the most tokens of a sample: from 4 to {self.positions} for {name}, not {size}."
            )
        self.size = size or min(self.positions, _MOST_TOKENS)
        if self.kind != "masked" and own.eos_token is None:
            raise ValueError(f"The tokenizer of {name} has no eos_token, so no answer could end. Choose another model.")
        own.pad_token = own.pad_token or own.eos_token
        self._special = {*own.all_special_ids, *(at for at, one in own.added_tokens_decoder.items() if one.special)}

    def describe(self) -> str:
        """Return all that decides the tokens."""
        own = self.tokenizer
        own.backend_tokenizer.no_truncation(), own.backend_tokenizer.no_padding()  # what the last call left
        return repr((self.kind, self.size, own.chat_template, own.special_tokens_map, own.backend_tokenizer.to_str()))

    def use_template(self) -> None:
        """Give a tokenizer that has no chat template a plain one."""
        if self.kind == "causal" and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = _PLAIN_TEMPLATE

    def blocks(self, text: str, ends: bool) -> list[list[int]]:
        """Return plain text as samples of up to ``size`` tokens. Nothing is cut."""
        text += self.tokenizer.eos_token if ends and self.kind == "causal" else ""
        blocks = self.tokenizer([text], truncation=True, max_length=self.size, return_overflowing_tokens=True)
        return [block for block in blocks["input_ids"] if len(block) > 1]

    def chat(self, chat: Chat, first_answer: int = 0) -> tuple[list[int], bool]:
        """Return a chat's tokens, scoring the assistant's turns from ``first_answer`` on, and whether it was cut."""
        if self.kind == "seq2seq":
            source, target = self.prompt(chat[:-1]), self._ids(text_target=chat[-1]["content"])
            tokens = [~one for one in source[: self.size]] + target[: self.size]
            return tokens, len(tokens) < len(source) + len(target)
        tokens = self._marked(chat, first_answer)
        return tokens[: self.size], any(one >= 0 for one in tokens[self.size :])

    def _marked(self, chat: Chat, first_answer: int) -> list[int]:
        text = self._render(chat)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        tokens = [~one for one in ids]
        for turn in (at for at in range(first_answer, len(chat)) if is_scored(chat[at])):
            start, end = self._span(chat, turn, text)
            own = [at for at, (first, last) in enumerate(offsets) if first < end and last > start]
            ending = self._ending(ids, own[-1] + 1) if own else None
            for at in [*own, *(ending or ())]:
                tokens[at] = ids[at]
            if own and ending is None and turn == len(chat) - 1:  # or the model would never learn to stop
                tokens[own[-1] + 1 :] = [self.tokenizer.eos_token_id]
        return tokens

    def prompt(self, chat: Chat) -> list[int]:
        """Return the tokens after which the model answers."""
        if self.kind == "seq2seq":
            return self._ids("\n\n".join(message["content"] for message in chat))
        return self._ids(self._render(chat, add_generation_prompt=True), add_special_tokens=False)

    def end_of_turn(self) -> int:
        """Return the token that ends an answer."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
        scored = [one for one in self._marked(chat, 0) if one >= 0] if self.kind == "causal" else []
        return scored[-1] if scored else self.tokenizer.eos_token_id  # type: ignore[no-any-return]

    def _ids(self, *text: str, **options: Any) -> list[int]:
        return list(self.tokenizer(*text, verbose=False, **options)["input_ids"])

    def _render(self, chat: Chat, **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError) as error:
            raise RefusedChatError(str(error)) from error

    def _span(self, chat: Chat, turn: int, text: str) -> tuple[int, int]:
        """Return where a turn's own words are: few templates mark that, so see what changes when they are replaced."""
        other = self._render([*chat[:turn], {"role": "assistant", "content": _MARK}, *chat[turn + 1 :]])
        start = _shared(text, other)
        return start, len(text) - _shared(text[start:][::-1], other[start:][::-1])

    def _ending(self, ids: Sequence[int], first: int) -> range | None:
        """Return the places up to the special token that ends a turn, if only white space comes before one."""
        for at in range(first, len(ids)):
            if ids[at] in self._special and ids[at] != self.tokenizer.unk_token_id:
                return range(first, at + 1)
            if self.tokenizer.decode(ids[at]).strip():
                break
        return None


def _shared(one: str, other: str) -> int:
    """Return how many characters two texts begin with alike."""
    return next(
        (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), min(len(one), len(other))
    )


class RefusedChatError(ValueError):
    """The template does not take a chat, for instance because its roles do not alternate."""
