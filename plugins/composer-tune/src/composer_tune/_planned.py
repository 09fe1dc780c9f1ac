"""What the search takes from ``composer recommend``, and whether it can change the batch size."""

import inspect
import math
from typing import Any

from composer_core.time import TimeUnit, ensure_time
from composer_recipes import Recipe
from composer_recommend import recommend_recipe
from composer_tune._validation import data_builder


def plan_of(recipe: Recipe) -> dict[str, Any]:
    """Return the plan's tables, the Trainer's arguments that go with them, and the length of run that each allows."""
    planned, advice = recommend_recipe(recipe)
    lengths = {key.partition(".")[2]: one.length for one in advice for key in one.settings}
    own, new = (ensure_time(one.tables["trainer"]["max_duration"], TimeUnit.EPOCH) for one in (recipe, planned))
    length = math.prod(one.length for one in advice)
    trainer = {"precision": planned.tables["trainer"].get("precision", "auto"), "step_schedulers_every_batch": True}
    if (own.unit, new.unit) == (TimeUnit.BATCH, TimeUnit.SAMPLE):  # a method of the plan may resize the batches
        trainer |= {"max_duration": f"{round(new.value / length)}sp", "scale_schedule_ratio": 1}
    tables = {section: planned.tables[section] for section in ("optimizer", "scheduler", "algorithms")}
    return {**tables, "trainer": trainer, "length": length, "lengths": lengths}


def batch_size_of(recipe: Recipe) -> int | None:
    """Return the training batch size, if the data's builder takes one."""
    ((name, table),) = recipe.tables["data"].items()
    parameter = inspect.signature(data_builder(name)).parameters.get("batch_size")
    size = (table | table.get("train", {})).get("batch_size", parameter and parameter.default)
    return size if isinstance(size, int) else None
