"""A learner may skip a slow measurement. The cell that sums them up then shows those that were taken."""

from types import SimpleNamespace

import nbformat
import pytest

from lab.course import plots
from lab.paths import NOTEBOOKS
from tests.course.cells import run_cell


def test_lesson_10_plots_the_formats_that_were_measured_and_still_guards_their_order(tmp_path, monkeypatch):
    cells = nbformat.read(NOTEBOOKS / "10-benchmark.ipynb", as_version=4).cells
    (cell,) = [cell.source for cell in cells if "plots.speeds(" in cell.source]
    monkeypatch.setattr(plots, "speeds", lambda results: print(*(each.name for each in results.formats)))

    def plotted(**errors):
        formats = [SimpleNamespace(name=name, errors={"lab": error}) for name, error in errors.items()]
        suite = SimpleNamespace(results=SimpleNamespace(formats=formats))
        return run_cell(cell, tmp_path, {"suite": suite, "model": "ours", "DEFAULT_MODEL": "ours"}).split()

    assert plotted(int4=0.5, float32=0.0) == ["int4", "float32"]
    with pytest.raises(AssertionError):
        plotted(int8=0.5, int4=0.05)
