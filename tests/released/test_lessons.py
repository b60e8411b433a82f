"""A released lesson stays in a learner's workspace, so it must run on today's code."""

import ast
import json
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.released.releases import RELEASES, code_cells, exercises_in, lessons_of, starters_of

pytestmark = pytest.mark.ci

LESSONS = [(release, lesson) for release in RELEASES for lesson in lessons_of(release)]


def each_of(lessons):
    names = [f"{release.name}-{lesson.stem}" for release, lesson in lessons]
    return pytest.mark.parametrize(("release", "lesson"), lessons, ids=names)


@pytest.fixture
def workspace(release, tmp_path):
    shutil.copy(release / "stored/.lab-workspace.json", tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path / "copies", ignore_errors=True)


def progress_in(workspace):
    file = workspace / "progress.json"
    return json.loads(file.read_text())["exercises"] if file.exists() else {}


@pytest.mark.long
@each_of(LESSONS)
def test_a_solved_lesson_runs_from_a_cold_kernel(lesson, workspace):
    notebook = nbformat.read(shutil.copy(lesson, workspace), as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": workspace}}).execute()
    solved = {name: record["solved"] for name, record in progress_in(workspace).items()}
    assert solved == dict.fromkeys(exercises_in(lesson), True)


def is_needed_by_a_starter(statement):
    """An import, the making of a copy of lab, or the name of one of its files. None of these runs a model."""
    if isinstance(statement, ast.Assign):
        target, value = ast.unparse(statement.targets[0]), ast.unparse(statement.value)
        return target.isupper() or value.startswith("Copy(")
    return isinstance(statement, ast.Import | ast.ImportFrom)


@each_of([(release, lesson) for release, lesson in LESSONS if "Copy(" in lesson.read_text()])
def test_the_starters_that_edit_a_copy_say_not_yet(release, lesson, workspace):
    """These quote the engine's source, so they can break while the solutions still work."""
    script = []
    for cell in code_cells(lesson):
        if "exercise" in cell.metadata:
            script.append(starters_of(release)[cell.metadata.exercise])
        else:
            script += map(ast.unparse, filter(is_needed_by_a_starter, ast.parse(cell.source).body))
    (workspace / "starters.py").write_text("\n".join(script))
    run = subprocess.run([sys.executable, "starters.py"], cwd=workspace, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("Not yet.") == len(exercises_in(lesson)), run.stdout
    assert progress_in(workspace) == {}, run.stdout  # A starter that broke would count as a failed attempt.
