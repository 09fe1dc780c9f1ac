"""What the worker does. Arguments and results are plain data."""

import gc
import time
from pathlib import Path
from typing import Any

from composer_core.state import State
from composer_recipes import Recipe, Summary, build_trainer, resolve, scores_of
from composer_tune._declarations import declared_space
from composer_tune._observer import Observer, Stop
from composer_tune._planned import batch_size_of, plan_of
from composer_tune._validation import with_validation

_LESS_IS_BETTER = ("loss", "entropy", "perplexity", "error")
_WRITERS = ("CheckpointSaver", "ExportForInferenceCallback")  # by name, as the second need not be installed
_REHEARSED_BATCHES = 2
_rehearsed: set[str] = set()


def check(recipe: dict[str, Any], metric: str | None, holdout: float | None) -> dict[str, Any]:
    """Try a few batches, so that a mistake shows at once. Return the resolved tables and the metric."""
    given = _read(recipe)
    state = _rehearse(_prepared(given, holdout))
    scores = scores_of(state)
    if not scores:
        raise given.error("it evaluates nothing. Give the model a metric, and the data an evaluation split.")
    name = metric or Summary(scores, 0, 0, 0, None).score_name or ""
    if name not in scores:
        raise given.error(f"it has no metric {name!r}. Choose one of {', '.join(scores)}.")
    return {"tables": given.tables, "metric": {"name": name, "sign": 1 if _more_is_better(state, name) else -1}}


def describe(recipe: dict[str, Any], holdout: float) -> dict[str, Any]:
    """Return what the installed plugins offer to search on this recipe's model and data."""
    given = _read(recipe)
    observer, bare = Observer(batches=1), _prepared(given, holdout).override({"algorithms": {}})
    state = _fit(bare, observer, eval_subset_num_batches=0)
    try:
        plan, broken = plan_of(_prepared(given, holdout)), {}
    except Exception as error:  # one rule's fault must not end the search
        plan, broken = None, {"the recommended plan": f"{type(error).__name__}: {error}"}
    space = declared_space(given, state.model, observer.first_batch, plan)
    return space | {"plan": plan, "batch_size": batch_size_of(given), "broken": space["broken"] | broken}


def train(recipe: dict[str, Any], seed: int, holdout: float | None, allowance: float, **watch: Any) -> dict[str, Any]:
    """Train once within ``allowance`` seconds, and return the fields of a run. ``watch`` goes to the observer."""
    observer = Observer(deadline=time.monotonic() + allowance, **watch)
    prepared = _prepared(_read(recipe), holdout)
    if _kind(prepared) not in _rehearsed:
        _rehearse(prepared)
    gc.collect()
    status, reason = "done", ""
    try:
        _fit(prepared, observer, seed=seed)
    except Stop as stop:
        status, reason = stop.args
    return {"status": status, "reason": reason, "seconds": observer.seconds, "curve": observer.curve}


def _read(recipe: dict[str, Any]) -> Recipe:
    folder = recipe["factory_folder"]
    return resolve(Recipe(recipe["tables"], recipe["source"], folder and Path(folder)))


def _prepared(recipe: Recipe, holdout: float | None) -> Recipe:
    """A measured run must not write checkpoints or logs, nor resume from an earlier run's."""
    saving = {f"trainer.{key}": None for key in recipe.tables["trainer"] if key.startswith(("save_", "autoresume"))}
    quiet = {"trainer.progress_bar": False, "trainer.log_to_console": False, "loggers": {}}
    recipe = recipe.override(saving | quiet)
    return recipe if holdout is None else with_validation(recipe, holdout)


def _fit(recipe: Recipe, observer: Observer, **trainer_arguments: Any) -> State:
    trainer = build_trainer(recipe, callbacks=[observer], eval_interval=observer.is_due, **trainer_arguments)
    trainer.state.callbacks = [one for one in trainer.state.callbacks if not _writes_files(one)]
    try:
        trainer.fit()
    finally:
        trainer.close()
    return trainer.state


def _writes_files(callback: object) -> bool:
    """Asked of the built callback, so that a subclass or a factory's is found too."""
    return any(kind.__name__ in _WRITERS for kind in type(callback).__mro__)


def _rehearse(recipe: Recipe) -> State:
    """The first steps of anything pay for imports and set-up, which would count against whichever run came first."""
    _rehearsed.add(_kind(recipe))
    return _fit(recipe, Observer(batches=_REHEARSED_BATCHES), eval_subset_num_batches=1)


def _kind(recipe: Recipe) -> str:
    names = [list(recipe.tables[section]) for section in ("model", "data", "optimizer", "algorithms")]
    return repr([recipe.factory_folder, names])


def _more_is_better(state: State, name: str) -> bool:
    for label, metrics in state.eval_metrics.items():
        for own_name, metric in metrics.items():
            declared = getattr(metric, "higher_is_better", None)
            if name in (own_name, f"{label}/{own_name}") and declared is not None:
                return bool(declared)
    return not any(word in name.lower() for word in _LESS_IS_BETTER)
