import math
from pathlib import Path

import pytest

from composer._cli import main
from composer_recipes import Recipe, RecipeError, load_recipe, parse_setting, resolve, run

TOO_MUCH = {
    "size": ("#" * 2**20, "larger than a recipe may be"),
    "arrays": ("a = " + "[" * 70 + "]" * 70, "64 levels"),
    "arrays past the parser's limit": ("a = " + "[" * 10**5 + "]" * 10**5, "64 levels"),
    "inline tables": ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "64 levels"),
    "dotted key": ("a." * 10**5 + "a = 1", "64 levels"),
    "dotted key in an inline table": ("a = {" + "a." * 10**5 + "a = 1}", "64 levels"),
    "heading": ("[callbacks" + '."a"' * 900 + "]", "64 levels"),
    "version": ("[version]\na = " + "[" * 300 + "]" * 300, "64 levels"),
    "name": (f"[callbacks.{'x' * 10**5}]", "100000 characters, and the limit is 255"),
    "digits": ("a = " + "1" * 10**5, "too many digits"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_file_past_a_limit_is_refused_in_a_short_message(recipe_file, kind):
    line, cause = TOO_MUCH[kind]
    recipe_file.write_text(recipe_file.read_text() + line)
    with pytest.raises(RecipeError, match=f"points.toml.*{cause}") as refusal:
        load_recipe(recipe_file)
    assert len(str(refusal.value)) < len(str(recipe_file)) + 200


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("trainer.compile_config=" + "[" * 5000 + "]" * 5000, "64 levels"),
        ("trainer.compile_config=" + "[" * 100 + "]" * 100, "64 levels"),
        ("trainer" + ".a" * 5000 + "=1", "64 levels"),
        ("trainer.run_name=" + "é" * 128, "run_name of 256 bytes"),
        ("optimizer.lr=nan", "finite number for 'lr'"),
        ("optimizer.weight_decay=1e999", "finite number for 'weight_decay'"),
        ("optimizer.Adam.betas=[0.9, -nan]", "finite number for 'betas'"),
        ("trainer.dist_timeout=inf", "finite number for 'dist_timeout'"),
        ("trainer.compile_config={options = {a = -inf}}", "finite number for 'compile_config'"),
        ("data.test.count=nan", "finite number for 'count'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_setting_past_a_limit_or_not_finite_is_refused(recipe_file, setting, cause):
    with pytest.raises(RecipeError, match=cause):
        resolve(load_recipe(recipe_file).override(dict([parse_setting(setting)])))


def test_what_is_within_the_limits_is_read_as_written(recipe_file):
    kept = {"a": "x\xa0'y", "b": 'x\xa0"#', "c": 'x\n\xa0"y"', "d": "x\n\xa0'"}
    lines = ['a = "x\xa0\'y"', "b = 'x\xa0\"#' # it's", 'c = """x\n\xa0"y""""', "d = '''x\n\xa0''''"]
    lines += [f"key{number} = {number}" for number in range(5000)]
    recipe_file.write_text("[trainer]\n" + "\n".join(lines).replace(" ", "\xa0"), encoding="utf-8")
    assert load_recipe(recipe_file).tables["trainer"] == kept | {f"key{number}": number for number in range(5000)}
    assert Recipe({"trainer": {}}).override({"trainer" + ".a" * 60: 1}).get("trainer" + ".a" * 60) == 1


def test_infinity_is_left_to_a_threshold_and_to_ones_own_code(recipe_file):
    changes = {"data.count": math.inf, "scheduler.ReduceLROnPlateau.threshold": math.inf}
    assert resolve(load_recipe(recipe_file).override(changes)).get("scheduler.threshold") == math.inf


@pytest.mark.parametrize("text", ["{run_name}/ck", "{run_name}", "{batch:06d}.pt", "{epoch}-{rank}.pt", "{{a}}/ck"])
def test_a_setting_that_starts_with_a_template_field_is_text(text):
    assert parse_setting(f"a.b={text}") == ("a.b", text)


@pytest.mark.parametrize("text", ["{lr: 0.1}", "{lr:0.1}", "{lr = 0.1", '{"lr"}'])
def test_a_mistyped_table_is_not_taken_for_a_template(text):
    with pytest.raises(RecipeError, match="not a TOML array or table"):
        parse_setting(f"a.b={text}")


@pytest.mark.filterwarnings("default:The run has diverged")
def test_the_command_fails_for_a_run_that_diverged_also_when_repeated_and_keeps_its_results(recipe_file, capsys):
    for _ in range(2):
        assert main(["train", str(recipe_file), "--set", "optimizer.lr=1e30", "--set", "trainer.autoresume=true"]) == 1
        assert capsys.readouterr().err.splitlines()[-1].startswith("composer: error: The run has diverged")
    assert Path("runs/points/summary.json").exists()


def test_from_python_a_run_that_diverged_warns_and_returns(recipe_file):
    with pytest.warns(UserWarning, match="diverged"):
        assert run(load_recipe(recipe_file).override({"optimizer.lr": 1e30})).samples == 32
