"""The suite's results as the manual's two tables. ``runs[task][contender]`` is a list with a run for each seed."""

import statistics

from _harness import median, spread
from _suite_tasks import TASKS

_POINTS, _SHARE_OF_A_LOSS = 0.5, 0.01


def _gain(task, ours, other):
    """Return by how much a score is better, in points, or in percent of a loss."""
    return 100 * (other - ours) / other if task.scores_a_loss else ours - other


def is_as_good(task, runs, target):
    return _gain(task, median(runs, "score"), target) >= (-100 * _SHARE_OF_A_LOSS if task.scores_a_loss else -_POINTS)


def _row(*cells):
    return f"| {' | '.join(cells)} |"


def races(runs):
    """Yield the lines of the table of times. A ratio is over the fastest loop that is as good as the plain one."""
    yield _row("Task", "Contender", "Seconds", "Score", "Over the plan")
    yield "|---" * 5 + "|"
    ratios = {"AdamW": {}, "best": {}}
    for name, own in runs.items():
        task, target, ours = TASKS[name], median(own["plain"], "score"), median(own["composer"], "seconds")
        heading = f"{task.title}{' (held back)' * task.is_held_back}"
        for contender in [one for one in own if not one.startswith("without")]:
            ratio, is_good = median(own[contender], "seconds") / ours, is_as_good(task, own[contender], target)
            score = spread(own[contender], "score") + ("" if is_good else ", worse")
            label = {"composer": "**The plan**", "plain": "AdamW", "plain muon": "torch's Muon"}[contender]
            shown = "" if contender == "composer" else f"{ratio:.2f}x"
            yield _row(heading, label, spread(own[contender], "seconds", 3), score, shown)
            heading = ""
            if contender != "composer" and is_good:
                ratios["best"][name] = min(ratio, ratios["best"].get(name, ratio))
        ratios["AdamW"][name] = median(own["plain"], "seconds") / ours
    for loop, own in ratios.items():
        for which, kept in {"all": (True, False), "held-back": (True,)}.items():
            if values := [ratio for name, ratio in own.items() if TASKS[name].is_held_back in kept]:
                yield f"Geometric mean of {which} tasks over the {loop} loop: {statistics.geometric_mean(values):.2f}x"


def effects(runs):
    """Yield the lines of the table of what each method changed: the score, and the time for as many samples."""
    methods = list(dict.fromkeys(one for own in runs.values() for one in own if one.startswith("without")))
    yield _row("Task", *(method.removeprefix("without ") for method in methods))
    yield "|---" * (len(methods) + 1) + "|"
    for name, own in runs.items():
        task, cells = TASKS[name], []
        for without in (own.get(method) for method in methods):
            if without is None:
                cells.append("")
                continue
            gain = _gain(task, median(own["composer"], "score"), median(without, "score"))
            cost = own["composer"][-1]["seconds"] / median(without, "seconds")  # the run nearest in time
            cells.append(f"{gain:+.1f}{'%' * task.scores_a_loss} in {cost:.1f}x")
        yield _row(task.title, *cells)
