"""A run's name stays a name in every path."""

import os

import pytest

from composer_core.file_helpers import format_name


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("~", "{run_name}/ck"),
        ("~root", "{run_name}"),
        ("~", "./{run_name}/log.txt"),
        ("~/x", "{run_name}/ck"),
        ("a::memory", "memory://bucket/{run_name}"),
        ("x" * 256, "{run_name}/ck"),
        ("é" * 128, "runs/{run_name}"),
        ("x" * 250, "{run_name}-rank{rank}.pt"),
    ],
    ids=lambda value: value[:24],
)
def test_a_name_that_would_be_another_place_or_too_long_is_refused(name, template):
    with pytest.raises(ValueError, match=r"run_name=.*Choose a"):
        format_name(template, name)


@pytest.mark.parametrize("name", ["~", "..", "../..", "/etc", "a\\..\\b", "$HOME", "12:30", "x" * 255], ids=len)
def test_a_name_below_a_folder_is_one_entry_in_it(name):
    path = os.path.abspath(os.path.expanduser(format_name("~/runs/{run_name}", name)))
    assert os.path.dirname(path) == os.path.expanduser("~/runs")


def test_the_trainer_refuses_such_a_name_only_where_it_would_be_in_a_path(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(ValueError, match="run_name='~'"):
        tiny.fit(run_name="~", save_folder="{run_name}/ck")
    assert not list(tmp_path.iterdir())
    assert tiny.fit(run_name="~" * 300, save_folder="ck", max_duration="1ba").saved_checkpoints


def test_a_file_whose_name_is_at_the_limit_is_saved(tiny, tmp_path):
    tiny.fit(run_name="x" * 252, save_folder=tmp_path, save_filename="{run_name}.pt", max_duration="1ba")
    assert (tmp_path / f"{'x' * 252}.pt").is_file()
