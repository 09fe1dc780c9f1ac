"""A language model's finished run, which answers, evaluates and exports."""

from __future__ import annotations

import copy
import functools
import hashlib
import math
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from composer_alg_chunked_cross_entropy import lazy_logits
from composer_core.device import get_device
from composer_core.iter_helpers import ensure_tuple
from composer_core.state import State
from composer_core.weights import evaluation_weights
from composer_finetune._folder import MODEL, Finished, check_empty, read_card, writing_model
from composer_finetune._language.answering import generate, last_answer, prompts_in
from composer_finetune._language.corpus import Corpus
from composer_finetune._language.loading import TokenLoader
from composer_finetune._language.reading import find_layout
from composer_finetune._language.tokenizing import Tokenizing
from composer_finetune._restoring import restore
from composer_finetune._sources.from_transformers import quiet
from composer_models_nlp import HuggingFaceModel, create_language_model
from composer_recipes import load_recipe

_AT_ONCE = 8
_FEWEST_NEW_TOKENS, _USUAL_NEW_TOKENS = 32, 256


class LanguageRun(Finished):
    """A language model's finished run. Its model is loaded when it is first needed, and computes in float32."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if self._model_folder is None:  # composer train ran the recipe, or the run is unfinished
            self._temporary = tempfile.TemporaryDirectory()
            self._model_folder = keep_best_model(
                folder, restore(folder).state, Path(self._temporary.name), _USUAL_NEW_TOKENS
            )
        self._saved, self._card = str(self._model_folder), read_card(self._model_folder)

    @property
    def _base(self) -> str | None:
        base: str | None = self._card["base"]
        if base and os.path.isabs(base) and not os.path.isdir(base):
            raise FileNotFoundError(f"This run's adapter is for the model in {base}, which is gone. Put it back there.")
        return base

    @functools.cached_property
    def _tokenizing(self) -> Tokenizing:
        return Tokenizing(self._base or self._saved, self._card["size"], tokenizer=self._saved)

    @functools.cached_property
    def _model(self) -> HuggingFaceModel:
        base = self._base
        with quiet():
            network = create_language_model(base or self._saved).model
            if base and _digest(network) != self._card["base_sha256"]:
                raise ValueError(f"This run's adapter is for {base}, whose weights have changed since. Put them back.")
            network = peft.PeftModel.from_pretrained(network, self._saved).merge_and_unload() if base else network
        if self._tokenizing.kind != "masked":
            ends = {*ensure_tuple(network.generation_config.eos_token_id), *self._card["end_tokens"]}
            network.generation_config.eos_token_id = sorted(ends)
        return HuggingFaceModel(network.to(get_device(None).torch_device)).eval()

    def predict(
        self, data: Any, input: str | Sequence[str] = (), max_new_tokens: int | None = None
    ) -> list[dict[str, Any]]:
        """Return the ``input`` and the ``prediction`` of each prompt, decoded greedily. An empty one has ``None``.

        Args:
            data: A table, a ``.txt`` with a prompt on each line, or a list of prompts or of lists of messages.
            input: A table's column of prompts or chats. Defaults to that of training.
            max_new_tokens: The most tokens of an answer. Defaults to the length of the longest in training.
        """
        prompts = prompts_in(data, ensure_tuple(input), self._card["input"], self._tokenizing, self._card["form"])
        texts = iter(self._generate([tokens for _, tokens in prompts if tokens], max_new_tokens))
        return [{"input": shown, "prediction": next(texts) if tokens else None} for shown, tokens in prompts]

    def _generate(self, prompts: list[list[int]], max_new_tokens: int | None = None) -> list[str]:
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"max_new_tokens is at least 1, not {max_new_tokens}.")
        most = max_new_tokens or self._card["max_new_tokens"]
        return generate(self._model.model, self._tokenizing, prompts, most)

    def _answers(self, corpus: Corpus, rows: Tensor) -> list[dict[str, str]]:
        """Return the ``prompt`` of each sample's last answer, that ``answer``, and the model's ``prediction``."""
        pairs = [last_answer(corpus[row], self._card["form"]) for row in rows.tolist()]
        decode = functools.partial(self._tokenizing.tokenizer.decode, skip_special_tokens=True)
        return [
            {"prompt": decode(prompt).strip(), "answer": decode(answer).strip(), "prediction": prediction.strip()}
            for (prompt, answer), prediction in zip(pairs, self._generate([one for one, _ in pairs]), strict=True)
        ]

    def evaluate(
        self,
        data: str | os.PathLike[str] | None = None,
        input: str | Sequence[str] = (),
        label: str | Sequence[str] = (),
        exact_match: bool | str = False,
    ) -> dict[str, float]:
        """Return the loss and the perplexity on data, or on its test split if it has splits. It defaults to the run's.

        With ``exact_match``, also generate each answer, and give the share that equal their label. If it is a regular
        expression, its last match in each is compared.
        """
        root = Path(data or load_recipe(self.folder / "recipe.toml").get("data.root")).expanduser()
        usual = self._card["input"], self._card["label"]
        layout = find_layout(root, ensure_tuple(input), ensure_tuple(label), usual)
        if layout.form == "texts" != self._card["form"]:
            raise ValueError(f"{root} has no answers to score. Name their column with --label.")
        pattern_of(exact_match, has_answers="texts" not in (layout.form, self._card["form"]))
        corpus = Corpus(layout, self._tokenizing)
        splits = (corpus if data else corpus.hold_out()).splits
        for note in corpus.notes() + [f"the ends of {corpus.cut} long samples"] * bool(corpus.cut):
            warnings.warn(f"Left out {note}", stacklevel=2)
        return self._score(corpus, next(splits[one] for one in ("test", "val", "train") if one in splits), exact_match)

    @torch.no_grad()
    def _score(self, corpus: Corpus, rows: Tensor, exact_match: bool | str) -> dict[str, float]:
        """Return the metrics of some samples."""
        model, total, count = self._model, 0.0, 0
        loader, generator = TokenLoader(corpus, rows, self._tokenizing, _AT_ONCE, False), torch.Generator()
        for indices in torch.arange(len(rows)).split(_AT_ONCE):
            batch = get_device(None).batch_to_device(loader.load(indices, 0, generator.manual_seed(int(indices[0]))))
            if scored := int(model.loss_denominator(batch) or 0):
                with lazy_logits(model):
                    total, count = total + float(model(batch).loss) * scored, count + scored
        loss = torch.tensor(total / count if count else math.nan, dtype=torch.float64)
        metrics = {"LanguageCrossEntropy": float(loss), "LanguagePerplexity": float(loss.exp())}
        if (pattern := pattern_of(exact_match)) is not None:
            pairs = [
                [pattern.findall(one[key])[-1:] for key in ("answer", "prediction")]
                for one in self._answers(corpus, rows)
            ]
            metrics["ExactMatch"] = sum(bool(answer) and answer == given for answer, given in pairs) / len(pairs)
        return metrics

    def export(self, format: str | None, output: str | os.PathLike[str]) -> Path:
        """Write a folder for ``from_pretrained``, with the tokenizer and its template, and return its path.

        ``'huggingface'`` is the whole model, with any adapter merged in. ``'peft'`` is the adapter alone.
        """
        output, formats = Path(output).expanduser(), ["huggingface", "peft"][: 1 + bool(self._card["base"])]
        if format not in (*formats, None):
            raise ValueError(
                f"This run's model cannot be exported as {format!r}. Its formats are {', '.join(formats)}."
            )
        check_empty(output)
        if format == "peft":
            return Path(shutil.copytree(self._saved, output, dirs_exist_ok=True))
        with quiet():
            self._model.model.save_pretrained(output)
            self._tokenizing.tokenizer.save_pretrained(output)
        return output


def pattern_of(exact_match: bool | str, has_answers: bool = True) -> re.Pattern[str] | None:
    """Return what finds the part of an answer that is compared."""
    if exact_match and not has_answers:
        raise ValueError("--exact-match compares answers, and plain text has none. Leave it out.")
    try:
        return re.compile("(?s).+" if exact_match is True else exact_match) if exact_match else None
    except re.error as error:
        raise ValueError(f"--exact-match takes a regular expression, and {exact_match!r} is none: {error}.") from None


def keep_best_model(run: Path, state: State, parent: Path, longest_answer: int) -> Path:
    """Write a run's best adapter or weights under ``parent``, with the tokenizer."""
    recipe = load_recipe(run / "recipe.toml")
    name, data = recipe.get("model.name"), recipe.get("data.language_data")
    network, tokenizing = state.model.model, Tokenizing(data["model"], data.get("size"))
    layout = find_layout(Path(data["root"]).expanduser(), *(ensure_tuple(data.get(key)) for key in ("input", "label")))
    if layout.form != "texts":
        tokenizing.use_template()
    ends = [tokenizing.tokenizer.eos_token_id, *([tokenizing.end_of_turn()] if layout.form != "texts" else [])]
    longest = min(longest_answer, _USUAL_NEW_TOKENS) if layout.form == "texts" else longest_answer
    card = {
        "task": "language",
        "form": layout.form,
        "input": layout.input,
        "label": layout.label,
        "size": tokenizing.size,
    }
    card |= {"end_tokens": ends, "max_new_tokens": max(longest, _FEWEST_NEW_TOKENS), "base": None}
    with quiet(), evaluation_weights(state):
        if hasattr(network, "merge_and_unload") and (
            recipe.get("model.model_config") or not recipe.get("model.use_pretrained", True)
        ):
            network = copy.deepcopy(network).float().merge_and_unload()  # no published model is its base
        elif hasattr(network, "merge_and_unload"):
            card |= {"base": name, "base_sha256": _digest(create_language_model(name).model)}
        with writing_model(parent / MODEL, card) as folder:
            network.save_pretrained(folder, **({"save_embedding_layers": False} if card["base"] else {}))
            tokenizing.tokenizer.save_pretrained(folder)
    return folder


def _digest(network: Any) -> str:
    """Return a digest of the weights that does not depend on their names, which transformers changes now and then."""
    digests = (hashlib.sha256(one.detach().numpy().tobytes()).digest() for one in network.base_model.parameters())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
