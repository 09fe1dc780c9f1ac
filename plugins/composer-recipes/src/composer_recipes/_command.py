"""``composer train``."""

import argparse
import contextlib

from composer_recipes._reading import bundled_recipes, load_recipe, parse_setting


def main(argv: list[str]) -> None:
    """Train from a recipe: a TOML file, or the name of a bundled one."""
    args = _parser().parse_args(argv)
    recipe = load_recipe(args.recipe)
    for key, value in map(parse_setting, args.set):
        recipe = recipe.override({key: value})

    # Only now, so that --help and a mistake in the file do not wait for torch.
    from composer_core import dist
    from composer_recipes._building import resolve
    from composer_recipes._health import Health
    from composer_recipes._output import default_output
    from composer_recipes._profiling import default_profiler
    from composer_recipes._running import run

    health = Health()
    if args.print:
        result = resolve(recipe).to_toml().rstrip()
    else:
        with contextlib.nullcontext(args.output) if args.output else default_output(recipe) as output:
            profiling = {"profiler": default_profiler(output)} if args.profile else {}
            result = str(run(recipe, output, callbacks=[health], **profiling))
    if dist.get_global_rank() == 0:
        print(result, flush=True)
        health.check()  # on this rank alone, or the launcher could stop it before it has written the results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="composer train", description=main.__doc__)
    parser.add_argument("recipe", metavar="RECIPE", help=f"a file, or one of: {', '.join(bundled_recipes())}")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key, such as trainer.max_duration=2ep or algorithms.MixUp=false; may be repeated",
    )
    parser.add_argument("--output", metavar="DIR", help="folder for the results (default: a new one under runs/)")
    parser.add_argument("--profile", action="store_true", help="show where a step's time goes, and write a trace")
    parser.add_argument("--print", action="store_true", help="check the recipe and print it, without training")
    return parser
