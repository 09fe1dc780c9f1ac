"""``composer recommend``."""

import argparse
import shlex
import sys
import textwrap
from pathlib import Path

from composer_recipes import load_recipe, parse_setting


def main(argv: list[str]) -> None:
    """Write a recipe that aims at another's quality in less time."""
    args = _parser().parse_args(argv)
    recipe = load_recipe(args.recipe)
    for key, value in map(parse_setting, args.set):
        recipe = recipe.override({key: value})
    if args.output and args.output.exists():
        raise FileExistsError(f"{args.output} exists. Choose another --output, or remove that file.")

    # Only now, so that --help and a mistake in the file do not wait for torch.
    from composer_core.file_helpers import written_whole
    from composer_recommend._plan import describe
    from composer_recommend._recipes import recommend_recipe

    planned, advice = recommend_recipe(recipe, pretrained=args.pretrained)
    reasons = (line for one in advice for line in textwrap.wrap(one.reason, 118))
    text = "".join(f"# {line}\n" for line in reasons) + "\n" + planned.to_toml()
    if replaced := [name for name in recipe.tables["algorithms"] if planned.get(f'algorithms."{name}"') is None]:
        print(f"The plan leaves out the recipe's {', '.join(replaced)}.", file=sys.stderr)
    if args.output is None:
        print(text, end="")
        return
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(args.output) as partial:
        partial.write_text(text, encoding="utf-8")
    print(f"{describe(advice)}\n\nTrain: composer train {shlex.quote(str(args.output))}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="composer recommend", description=main.__doc__)
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a file or a bundled name, with the duration that a plain loop would need")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key first, as for `composer train`")
    add("--output", type=Path, metavar="FILE", help="where to write the new recipe (default: print it)")
    add("--pretrained", action=argparse.BooleanOptionalAction, help="whether the model is (default: ask its weights)")
    return parser
