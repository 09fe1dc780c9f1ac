import pytest

from composer_recipes import Recipe, RecipeError, bundled_recipes, load_recipe, parse_setting, resolve

SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "odd comment": lambda text: f"# coding: cp1252 {'§¤Ã©你ж' * 900}\n{text}".encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "other case": lambda text: (
        text.replace("[trainer]", "[Trainer]").replace("SGD", "sgd").replace("max_duration", "MaxDuration").encode()
    ),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "plural section": lambda text: text.replace("[optimizer.", "[optimizers.").encode(),
    "version 1": lambda text: f"version = 1\n{text}".encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_recipe_saved_another_way_is_the_same_run(recipe_file, way):
    expected = resolve(load_recipe(recipe_file))
    recipe_file.write_bytes(SAVED_AS[way](recipe_file.read_text()))
    assert resolve(load_recipe(recipe_file)) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_duration", "max_duraton", r"\[trainer\] has no key 'max_duraton'. Did you mean 'max_duration'\?"),
        ("width", "widht", "has no key 'widht'. Did you mean 'width'"),
        ("batch_size = 4", "batch_size = 4\ntest.cuont = 2", "has no key 'cuont'. Did you mean 'count'"),
        ("[trainer]", "[traner]", "'traner' is not a section. Did you mean 'trainer'"),
        ("optimizer.SGD", "optimizer.RMSporp", "Did you mean 'RMSprop'"),
        ("lr = 0.5", "[callbacks.CheckpointSavor]", "Did you mean 'CheckpointSaver'"),
        ("optimizer.SGD", "optimizer", r"'lr' is directly under \[optimizer\]"),
        ("lr = 0.5", "lr = 0.5\nLR = 1", "sets 'lr' twice"),
        ("lr = 0.5", "[optimizer.sgd]", "are the same component"),
        ("lr = 0.5", "[optimizer.Adam]", "has SGD and Adam"),
        ("lr = 0.5", "[Trainer]", "given twice"),
        ("lr = 0.5", "lr = 0,5", "line 13.*'lr = 0,5' is not valid TOML"),
        ("[trainer]", "```toml\n[trainer]", "Remove the Markdown fence"),
        ("seed = 17", 'save_folder = "C:\\Users"', "backslashes in single quotes"),
        ("lr = 0.5", 'lr = "0.5"', "needs a number for 'lr'"),
        ("width = 8", 'bias = "false"', "needs true or false for 'bias'"),
        ("width = 8", "width = 8.5", "needs a whole number for 'width'"),
        ("batch_size = 4", "", "needs the key 'batch_size'"),
        ('max_duration = "2ep"', "", "needs a length for the run"),
        ("seed = 17", 'model = "resnet"', "cannot set 'model'"),
        ("recipe_parts:model", "recipe_parts:nothing", "no attribute 'nothing'"),
        ("recipe_parts:model", "recipe_parts:calls", "must name a function or a class"),
        ('[data."recipe_parts:points"]\nbatch_size = 4', "", r"takes one \[data.NAME\] table"),
        ("[trainer]", "version = 2\n[trainer]", "version 2 of the recipe format"),
    ],
)
def test_a_mistake_is_refused_with_the_file_and_the_cure(recipe_file, old, new, message):
    recipe_file.write_text(recipe_file.read_text().replace(old, new))
    with pytest.raises(RecipeError, match=f"points.toml.*{message}"):
        resolve(load_recipe(recipe_file))


def test_text_that_is_not_utf8_is_refused_by_line(recipe_file):
    recipe_file.write_bytes("[trainer]\nrun_name = 'café'".encode("cp1252"))
    with pytest.raises(RecipeError, match="line 2: this is not UTF-8"):
        load_recipe(recipe_file)


def test_a_missing_recipe_suggests_the_nearest_file_or_bundled_one(recipe_file):
    with pytest.raises(RecipeError, match="Did you mean 'project/points.toml'"):
        load_recipe("project/point.toml")
    with pytest.raises(RecipeError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")


@pytest.mark.parametrize("name", bundled_recipes())
def test_every_bundled_recipe_names_only_what_exists(name):
    assert resolve(load_recipe(name)).get("trainer.max_duration")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2ep", "2ep"),
        ("3", 3),
        ("1e-3", 0.001),
        (".5", 0.5),
        ("False", False),
        ('"3"', "3"),
        ("[1, 2]", [1, 2]),
        ("{alpha = 1}", {"alpha": 1}),
        ("2025-01-31", "2025-01-31"),
        ("1 # of 3", "1 # of 3"),
        ("runs/lr=0.1", "runs/lr=0.1"),
        ("", None),
    ],
)
def test_a_setting_is_read_as_meant(text, value):
    assert repr(parse_setting(f"a.b={text}")) == repr(("a.b", value))


@pytest.mark.parametrize("setting", ["trainer.seed", "=3", "a.b=[1ep, 2ep]"])
def test_a_malformed_setting_is_refused(setting):
    with pytest.raises(RecipeError, match="KEY=VALUE|not a TOML array"):
        parse_setting(setting)


BASE = Recipe({"optimizer": {"SGD": {"lr": 0.1}}, "data": {"points": {}}, "algorithms": {"MixUp": {"alpha": 0.2}}})


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("optimizer.sgd.LR", 1, {"SGD": {"lr": 1}}),
        ("optimizer.momentum", 0.9, {"SGD": {"lr": 0.1, "momentum": 0.9}}),
        ("optimizer.nesterov", True, {"SGD": {"lr": 0.1, "nesterov": True}}),
        ("optimizer.lr", None, {"SGD": {}}),
        ("optimizer.Adam.lr", 1, {"Adam": {"lr": 1}}),
        ("optimizer.Adam", {}, {"Adam": {}}),
        ('optimizer."my.module:make".lr', 1, {"my.module:make": {"lr": 1}}),
        ("data.test.batch_size", 8, {"points": {"test": {"batch_size": 8}}}),
        ("algorithms.mix_up", False, {}),
        ("algorithms.MixUp", True, {"MixUp": {"alpha": 0.2}}),
        ("algorithms.BlurPool", True, {"MixUp": {"alpha": 0.2}, "BlurPool": {}}),
        ("algorithms.BlurPool.min_channels", None, {"MixUp": {"alpha": 0.2}}),
        ("algorithms", {}, {}),
    ],
)
def test_override_changes_a_copy(key, value, expected):
    before = BASE.to_toml()
    assert BASE.override({key: value}).tables[key.partition(".")[0]] == expected
    assert BASE.to_toml() == before


@pytest.mark.parametrize(
    ("setting", "nearest"),
    [
        ("algorithms.LabelSmooting=false", "LabelSmoothing"),
        ("algorithms.BlurPol=", "BlurPool"),
        ("algorithms.MixUp.alpa=", "alpha"),
        ("trainer.progres_bar=", "progress_bar"),
        ("trainer.compile_config.dynamc=", "dynamic"),
        ("optimizer.lrr=", "lr"),
        ("optimizer.SGDD=", "SGD"),
        ("data.test.cuont=", "count"),
    ],
)
def test_a_misspelt_removal_is_refused_with_the_nearest_name(recipe_file, setting, nearest):
    more = {"algorithms.LabelSmoothing": True, "trainer.compile_config.dynamic": False}
    with pytest.raises(RecipeError, match=f"points.toml.*Did you mean '{nearest}'"):
        load_recipe(recipe_file).override(more).override(dict([parse_setting(setting)]))


def test_removing_a_valid_name_that_is_absent_changes_nothing(recipe_file):
    recipe = load_recipe(recipe_file)
    keys = ["trainer.run_name", "optimizer.momentum", "optimizer.Adam.lr", "data.test.count", "data.eval_split"]
    assert recipe.override({"algorithms.mixup": False, **dict.fromkeys(keys)}) == recipe


def test_get_takes_the_keys_that_override_does():
    assert [BASE.get(key) for key in ("optimizer.lr", "Algorithms.mixup.alpha", "trainer.seed")] == [0.1, 0.2, None]


def test_awkward_text_survives_writing_and_reading(tmp_path):
    recipe = BASE.override({"trainer.run_name": 'a"b\\c\n[model]é'})
    (tmp_path / "saved.toml").write_text(recipe.to_toml(), encoding="utf-8")
    assert load_recipe(tmp_path / "saved.toml") == recipe
