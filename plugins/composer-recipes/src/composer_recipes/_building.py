"""Build the Trainer that a recipe describes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from composer_core import dist, reproducibility
from composer_core.callback import Callback
from composer_core.trainer import Trainer
from composer_recipes._components import Component, find_component
from composer_recipes._factories import OwnModules
from composer_recipes._limits import LONGEST_NAME
from composer_recipes._names import is_factory, match
from composer_recipes._recipe import Recipe
from composer_recipes._tables import KINDS

_DEFAULT_SEED = 0
_SPLITS = ("train", "test")
_FROM_OTHER_TABLES = (
    "model",
    "train_dataloader",
    "eval_dataloader",
    "optimizers",
    "schedulers",
    "algorithms",
    "callbacks",
    "loggers",
)


def resolve(recipe: Recipe) -> Recipe:
    """Check every name and key, building nothing. Return the recipe in their exact spelling, with a seed."""
    trainer = Component(recipe, "trainer", "", Trainer).arguments(recipe.tables["trainer"], _FROM_OTHER_TABLES)
    trainer.setdefault("seed", _DEFAULT_SEED)
    if (size := len((trainer.get("run_name") or "").encode(errors="replace"))) > LONGEST_NAME:
        raise recipe.error(f"[trainer] has a run_name of {size} bytes, and the limit is {LONGEST_NAME}. Shorten it.")
    tables = {"trainer": trainer}
    for section in KINDS:
        tables[section] = {component.name: _checked(component, table) for component, table in _each(recipe, section)}
    for section, fewest in (("model", 1), ("data", 1), ("optimizer", 0)):
        if not fewest <= len(tables[section]) <= 1:
            found = " and ".join(tables[section]) or "none"
            raise recipe.error(f"a recipe takes one [{section}.NAME] table, and this one has {found}.")
    if "max_duration" not in trainer:
        raise recipe.error('[trainer] needs a length for the run, such as max_duration = "2ep".')
    return replace(recipe, tables=tables)


def build_trainer(recipe: Recipe, *, callbacks: Sequence[Callback] = (), **trainer_arguments: Any) -> Trainer:
    """Seed the process and build the recipe's Trainer.

    ``callbacks`` run after the recipe's own. ``trainer_arguments`` go to the Trainer in place of the recipe's.
    """
    recipe = resolve(recipe)
    arguments = recipe.tables["trainer"] | trainer_arguments
    join_ranks(arguments)
    # One seed for every rank, so that all build the same model and the same split of the data.
    reproducibility.seed_all(arguments["seed"])
    model = _model(recipe)
    built = _around(recipe, model)
    has_code = any(is_factory(name) for section in KINDS for name in recipe.tables[section])
    built["callbacks"] = [*([OwnModules(recipe)] if has_code else []), *built["callbacks"], *callbacks]
    built |= {"model": model, **_dataloaders(*_each(recipe, "data")[0], given=arguments)}
    return Component(recipe, "trainer", "", Trainer)(**(built | arguments))


def model_and_loader(recipe: Recipe) -> tuple[Any, Any]:
    """Build only the recipe's model and training data."""
    recipe = resolve(recipe)
    return _model(recipe), _dataloaders(*_each(recipe, "data")[0], given=["eval_dataloader"])["train_dataloader"]


def training_arguments(recipe: Recipe, model: Any) -> dict[str, Any]:
    """Return the Trainer's arguments for a model of your own, from all but the recipe's model and data."""
    tables = {section: {one.name: _checked(one, own) for one, own in _each(recipe, section)} for section in KINDS}
    trainer = Component(recipe, "trainer", "", Trainer).arguments(recipe.tables["trainer"], _FROM_OTHER_TABLES)
    built = _around(replace(recipe, tables=tables), model)
    return {name: value for name, value in built.items() if value} | trainer


def _model(recipe: Recipe) -> Any:
    ((make, table),) = _each(recipe, "model")
    model = make(**table)
    if hasattr(model, "input_statistics"):  # loaders then take these in place of their defaults
        model.sets_input_statistics = True
    return model


def _around(recipe: Recipe, model: Any) -> dict[str, Any]:
    optimizers = [_optimizer(make, table, model) for make, table in _each(recipe, "optimizer")]
    return {
        "optimizers": optimizers or None,
        "schedulers": [_scheduler(make, table, optimizers) for make, table in _each(recipe, "scheduler")] or None,
        **{section: _build_all(recipe, section) for section in ("algorithms", "callbacks", "loggers")},
    }


def join_ranks(trainer_arguments: dict[str, Any]) -> None:
    """Start the process group as the Trainer would, because data builders and the output folder need it earlier."""
    if dist.get_world_size() > 1:
        timeout = {"timeout": trainer_arguments["dist_timeout"]} if "dist_timeout" in trainer_arguments else {}
        dist.initialize_dist(trainer_arguments.get("device"), **timeout)


def _each(recipe: Recipe, section: str) -> list[tuple[Component, dict[str, Any]]]:
    return [(find_component(recipe, section, name), table) for name, table in recipe.tables[section].items()]


def _build_all(recipe: Recipe, section: str) -> list[Any]:
    return [make(**table) for make, table in _each(recipe, section)]


def _checked(component: Component, table: dict[str, Any]) -> dict[str, Any]:
    if component.section == "data":
        return _checked_data(component, table)
    supplied = {"optimizer": list(component.parameters)[:1], "scheduler": ["optimizer"]}.get(component.section, [])
    arguments = component.arguments(table, supplied)
    component.require([*arguments, *supplied])
    return arguments


def _checked_data(builder: Component, table: dict[str, Any]) -> dict[str, Any]:
    """A data table also takes ``eval_split`` and the sub-tables ``train`` and ``test``."""
    shared, own = {}, {}
    for key, value in table.items():
        if (split := match(key, _SPLITS)) and isinstance(value, dict):
            own[split] = builder.arguments(value)
        elif match(key, ["eval_split"]):
            if not (isinstance(value, str) or value is False):
                raise builder.error(f"needs a split's name or false for 'eval_split', and got {value!r}.")
            own["eval_split"] = value  # type: ignore[assignment]
        else:
            shared[key] = value
    checked = builder.arguments(shared, ["split"]) | own
    for arguments in _arguments_by_loader(checked).values():
        builder.require(arguments)
    return checked


def _arguments_by_loader(table: dict[str, Any]) -> dict[str, dict[str, Any]]:
    own = {split: table[split] for split in _SPLITS if isinstance(table.get(split), dict)}
    shared = {key: value for key, value in table.items() if key not in own and key != "eval_split"}
    by_loader = {"train_dataloader": {"split": "train", **shared, **own.get("train", {})}}
    if eval_split := table.get("eval_split", "test"):
        by_loader["eval_dataloader"] = {"split": eval_split, **shared, **own.get("test", {})}
    return by_loader


def _dataloaders(builder: Component, table: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    return {name: builder(**arguments) for name, arguments in _arguments_by_loader(table).items() if name not in given}


def _optimizer(make: Component, table: dict[str, Any], model: Any) -> Any:
    named = getattr(make.make, "takes_named_parameters", False)
    return make(model.named_parameters() if named else model.parameters(), **table)


def _scheduler(make: Component, table: dict[str, Any], optimizers: list[Any]) -> Any:
    if "optimizer" not in make.parameters:
        return make(**table)
    if not optimizers:
        raise make.error("acts on an optimizer, so the recipe needs an [optimizer.NAME] table.")
    return make(optimizer=optimizers[0], **table)
