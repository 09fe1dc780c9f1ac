"""``composer finetune``, ``predict``, ``eval`` and ``export``. Each imports torch only once its arguments are read."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import composer_finetune
from composer_recipes import parse_setting


def finetune(argv: list[str]) -> None:
    """Fine-tune a pretrained model on a folder of images, a table of texts, or chats."""
    parser = argparse.ArgumentParser(prog="composer finetune", description=finetune.__doc__)
    parser.add_argument("model", metavar="MODEL", help="timm/NAME, torchvision/NAME, a Hugging Face model, or a folder")
    parser.add_argument("data", metavar="DATA", help="a folder of images, a table, a text file, or a folder of those")
    parser.add_argument("--output", metavar="DIR", help="the run's folder (default: runs/ and the data's name)")
    _add_columns(parser, "input", "label")
    parser.add_argument(
        "--task", choices=["multiclass", "binary", "multilabel", "regression", "language"], help="default: inferred"
    )
    parser.add_argument("--size", type=int, help="the side of the images, or the most tokens of a text")
    parser.add_argument("--budget", metavar="TIME", help="how long to train, such as 2m; more time trains more layers")
    parser.add_argument("--no-balance", dest="balance", action="store_false", help="do not weigh rare classes up")
    parser.add_argument("--full", action="store_true", help="train every weight of a language model, in place of LoRA")
    _add_exact_match(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key of the recipe")
    parser.add_argument("--dry-run", action="store_true", help="print what was found and what would be done, and stop")
    arguments = vars(parser.parse_args(argv))
    composer_finetune.finetune(settings=dict(map(parse_setting, arguments.pop("set"))), **arguments)


def predict(argv: list[str]) -> None:
    """Predict with a finished run: for a folder of images, or a table of texts."""
    parser = _parser("predict", predict.__doc__)
    parser.add_argument("data", metavar="DATA", help="a folder of images, an image, a table, or a text file")
    parser.add_argument("--output", type=Path, metavar="FILE", help="a .csv or .jsonl file (default: print CSV)")
    _add_columns(parser, "input")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the most tokens of a language model's answer")
    args = parser.parse_args(argv)
    if args.output and args.output.suffix.lower() not in (".csv", ".jsonl"):
        raise ValueError(f"The predictions go to a .csv or a .jsonl file, not to {args.output}.")
    if args.output and args.output.resolve() == Path(args.data).resolve():
        raise ValueError(f"The predictions would replace {args.data}. Choose another --output.")

    from composer_core.file_helpers import written_whole
    from composer_finetune._tables import as_csv

    run = composer_finetune.load_run(args.run)
    rows = run.predict(args.data, args.input, **_for_language(run, max_new_tokens=args.max_new_tokens))
    rows = [row | {"confidence": round(row["confidence"], 6)} if row.get("confidence") else row for row in rows]
    if args.output is None:
        sys.stdout.write(as_csv(rows))
        return
    text = as_csv(rows) if args.output.suffix.lower() == ".csv" else "".join(f"{json.dumps(row)}\n" for row in rows)
    with written_whole(args.output) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    print(f"Wrote {len(rows):,} predictions to {args.output}")


def evaluate(argv: list[str]) -> None:
    """Score a finished run on labelled data."""
    parser = _parser("eval", evaluate.__doc__)
    parser.add_argument("data", metavar="DATA", nargs="?", help="class folders or a table (default: the run's own)")
    _add_columns(parser, "input", "label")
    _add_exact_match(parser)
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    args = parser.parse_args(argv)
    run = composer_finetune.load_run(args.run)
    metrics = run.evaluate(
        args.data, args.input, args.label, **_for_language(run, exact_match=args.exact_match or None)
    )
    print(json.dumps(metrics) if args.json else "\n".join(f"{name:<20} {value:.4f}" for name, value in metrics.items()))


def export(argv: list[str]) -> None:
    """Write a finished run's model so that it runs without Composer."""
    parser = _parser("export", export.__doc__)
    formats = "onnx (default), torch_export, torchscript, huggingface or timm"
    parser.add_argument("--format", help=f"{formats}; for a language model, huggingface (default) or peft")
    parser.add_argument("--output", required=True, metavar="PATH", help="the file, or the folder")
    args = parser.parse_args(argv)
    print(f"Wrote {composer_finetune.load_run(args.run).export(args.format, args.output)}")


def _parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"composer {command}", description=description)
    parser.add_argument("run", metavar="RUN", help="the output folder of composer finetune or composer train")
    return parser


def _for_language(run: object, **options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    if given and isinstance(run, composer_finetune.Run):
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} is for a language model's run. Leave it out.")
    return given


def _add_exact_match(parser: argparse.ArgumentParser) -> None:
    text = "also score a language model's generated answers; with REGEX, by its last match in each"
    parser.add_argument("--exact-match", nargs="?", const=True, default=False, metavar="REGEX", help=text)


def _add_columns(parser: argparse.ArgumentParser, *roles: str) -> None:
    helps = {
        "input": "the column of the images, texts, chats or prompts; give two for pairs",
        "label": "the column of the labels or answers; give several that hold 0 and 1 for multi-label data",
    }
    for role in roles:
        parser.add_argument(f"--{role}", action="extend", nargs="+", default=[], metavar="COLUMN", help=helps[role])
