import math
import random

import pytest

from composer_tune._charts import pareto_front
from composer_tune._results import verdict
from composer_tune._session import parse_budget
from composer_tune._statistics import clear_sign, time_difference
from composer_tune._study import Metric, Run


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 31.821), (2, 6.965), (3, 4.541), (4, 3.747), (9, 2.821), (30, 2.457)]
)
def test_a_difference_is_clear_from_the_published_quantile_of_students_t_on(freedom, tabled):
    noise = [freedom] + [-1] * freedom  # a mean of 0 with a standard error of 1
    assert [clear_sign([mean + one for one in noise], 0) for mean in (tabled - 1e-3, tabled + 1e-3)] == [0, 1]


def _share_called_clear(speedup, noise):
    chance = random.Random(0)

    def timed(seconds):
        return seconds * math.exp(chance.gauss(0, noise))

    return sum(abs(time_difference([(timed(speedup), timed(1)) for _ in range(3)])[0]) for _ in range(1000)) / 1000


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15, 0.4])
def test_equal_recipes_are_seldom_told_apart_however_noisy_the_clock(noise):
    assert _share_called_clear(1, noise) <= 0.02


def test_a_real_speedup_is_found_and_a_trifling_one_is_not():
    assert _share_called_clear(1.5, 0.03) > 0.95
    assert _share_called_clear(1.03, 0.001) == 0


def _pairs(first, second):
    return [
        tuple(Run("compare", "", seed, "done", curve[-1][0], 0, curve) for curve in (first, second)) for seed in (0, 1)
    ]


def test_a_run_that_misses_the_target_is_never_said_to_reach_it_sooner():
    reaches, misses = [[2, 0.2, 0.5], [10, 1, 0.9]], [[1, 1, 0.5]]
    assert verdict(_pairs(reaches, misses), Metric("accuracy", 1), 0.9) == "worse by 0.4000, 10.00x faster"
    assert verdict(_pairs(reaches, misses), Metric("loss", -1), 0.5).endswith("at the target 2.00x sooner")
    assert verdict(_pairs([[10, 1, 0.5]], [[5, 1, 0.9]]), Metric("accuracy", 1), 0.9).endswith("at least 2.00x sooner")


def test_the_pareto_front_holds_the_points_that_nothing_beats():
    points = [(3, 0.7), (1, 0.5), (2, 0.8), (2, 0.6), (4, 0.9), (5, 0.2)]
    assert pareto_front(points, 1) == [(1, 0.5), (2, 0.8), (4, 0.9)]
    assert pareto_front(points, -1) == [(1, 0.5), (5, 0.2)]


@pytest.mark.parametrize(("budget", "seconds"), [("90s", 90), ("30m", 1800), ("1h30m", 5400), ("1.5M", 90), (7, 7)])
def test_budgets_are_read_with_their_units(budget, seconds):
    assert parse_budget(budget) == seconds


@pytest.mark.parametrize("budget", ["", "soon", "0m", "-5", "nan", "3ep"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="such as 90s"):
        parse_budget(budget)
