import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest

from composer.utils.reproducibility import seed_context

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(FOLDER.glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_one_epoch_learns_far_more_than_chance(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with seed_context():
        assert runpy.run_path(str(example))["main"](epochs=1) > 0.6


def test_the_notebook_runs_with_one_progress_display_for_a_fit(tmp_path):
    notebook = nbformat.read(FOLDER / "tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    first_fit = next(cell for cell in notebook.cells if cell.cell_type == "code")
    written = "".join(output.text for output in first_fit.outputs if output.get("name") == "stderr")
    shown = [line.rpartition("\r")[2] for line in written.split("\n")]
    (bar,) = [line for line in shown if "%|" in line]
    assert "100%|█" in bar and "loss" in bar and written.count("%|") > 1 and "\x1b" not in written
    assert float(first_fit.outputs[-1]["data"]["text/plain"].strip("'%")) > 70
