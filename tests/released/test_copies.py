"""A learner's copy of `lab`, as each release made it, is set aside whole, and its fixes come back.

copies/COMMIT.json has each copy's ledger and exercise files, at each stage that a learner may stop at.
"""

import ast
import json
import shutil
from functools import cache
from pathlib import Path

import pytest

from lab.course import broken_copy, my_copy
from lab.course.faults import earlier_copies
from lab.course.faults.incidents import COPIES
from lab.course.faults.own_copy import LEDGER
from lab.course.faults.regions import tidy
from lab.course.faults.starters import copy_for, starter_lines
from tests.course.cells import run_cell
from tests.released.releases import FIRST, RELEASES, code_cells, edits_a_copy, lessons_of, starters_of
from tests.support import edit_json

pytestmark = pytest.mark.ci

STAGES = {
    release: json.loads((release.parent / "copies" / f"{release.name}.json").read_text())
    for release in RELEASES
}
FIRST_WITH_A_LEDGER = FIRST.with_name("10b347e")
OWN_FILES = {"notes.txt": "Mój plan\r\n".encode(), "lab/engine/mine.py": b"\xff not even text"}


def each_copy(*stages):
    """Each release's copies at these stages. One that has a ledger is also tried with it deleted."""
    cases = []
    for release in RELEASES:
        for stage in filter(STAGES[release].get, stages):
            for name in sorted({path.split("/")[0] for path in STAGES[release][stage]}):
                label = f"{release.name}-{stage}-{name}"
                cases.append(pytest.param(release, stage, name, True, id=label))
                # After a restart, only the ledger has the fixes.
                if f"{name}/{LEDGER}" in STAGES[release][stage] and stage != "restarted":
                    cases.append(pytest.param(release, stage, name, False, id=f"{label}-ledger-deleted"))
    return pytest.mark.parametrize(("release", "stage", "name", "keeps_ledger"), cases)


@pytest.fixture(autouse=True)
def _in_a_workspace_without_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # test_lessons.py runs the checks.
    monkeypatch.setattr("lab.course.exercises.calls.check_for", lambda *_: False)


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unpack(release, stage, name, keeps_ledger=True):
    """Put a released copy in the workspace, with some files of the learner's own. Returns its folder."""
    files = {
        path: text.encode() for path, text in STAGES[release][stage].items() if path.startswith(f"{name}/")
    }
    for path, content in (files | {f"{name}/{path}": own for path, own in OWN_FILES.items()}).items():
        if keeps_ledger or not path.endswith(LEDGER):
            Path("copies", path).parent.mkdir(parents=True, exist_ok=True)
            Path("copies", path).write_bytes(content)
    return Path("copies", name)


@cache
def solved_cells(release, name):
    """The cells of the exercises that are answered in one copy, by exercise."""
    cells = {
        cell.metadata.exercise: cell.source
        for lesson in lessons_of(release)
        if edits_a_copy(lesson)
        for cell in code_cells(lesson)
        if "exercise" in cell.metadata and copy_for(cell.metadata.exercise) == name
    }
    assert cells
    return cells


def fixes_of(release, name):
    """What each of those cells writes: its first text or function."""
    fixes = {}
    for exercise, cell in solved_cells(release, name).items():
        first = next(each for each in ast.parse(cell).body if isinstance(each, ast.Assign | ast.FunctionDef))
        is_text = isinstance(first, ast.Assign)
        fixes[exercise] = tidy(first.value.value if is_text else ast.get_source_segment(cell, first))
    return fixes


def lines_in(copy, exercises):
    return {exercise: tidy(copy.region(exercise).text) for exercise in exercises}


def copy_of_the_first_release(name):
    from lab.course.faults import Copy

    return Copy(f"copies/{name}", *COPIES[name])


def run_released_cell(cell, exercise, copy):
    """With what the cells above it define, in any release. Returns what it printed."""
    file = earlier_copies.UNMARKED[exercise].file
    names = dict.fromkeys(["DTYPES", "LOADER", "RMS_NORM", "CACHE", "HELPER", "CHUNKED"], file)
    names |= {"copy": copy, "careless": copy, "check": lambda *_: False}
    return run_cell("import inspect\n" + cell, Path.cwd(), names)


@each_copy("solved", "restarted")
def test_my_copy_sets_it_aside_and_carries_the_fixes_over(release, stage, name, keeps_ledger, capsys):
    before, fixes = contents_of(unpack(release, stage, name, keeps_ledger)), fixes_of(release, name)
    copy = my_copy(name)
    said = capsys.readouterr().out
    assert f"kept as copies/{name}.1" in said
    assert all(f"Your lines for {exercise} are back" in said for exercise in fixes)
    assert lines_in(copy, fixes) == fixes

    # The learner's lesson goes on, in a new kernel, from an exercise's cell: as given, or as they solved it.
    for exercise, solved in solved_cells(release, name).items() if release != FIRST else ():
        for cell in (starters_of(release)[exercise], solved):
            assert "differ" not in run_cell(cell, Path.cwd())
            assert lines_in(copy, fixes) == fixes
    assert contents_of(Path(f"copies/{name}.1")) == before
    assert sorted(path.name for path in Path("copies").iterdir()) == [name, f"{name}.1"]


@each_copy("solved", "restarted")
def test_the_first_releases_lesson_sets_it_aside_and_brings_each_fix_back_in_turn(
    release, stage, name, keeps_ledger, capsys
):
    before, fixes = contents_of(unpack(release, stage, name, keeps_ledger)), fixes_of(release, name)
    for number in (1, 2):  # The learner restarts the lesson before it reaches an exercise.
        copy = copy_of_the_first_release(name)
        assert f"kept as {name}.{number}" in capsys.readouterr().out
    assert lines_in(copy, fixes) == lines_in(broken_copy(name), fixes)  # So the failure shows again.
    for exercise, fix in fixes.items():
        assert "are back" in run_released_cell(starters_of(FIRST)[exercise], exercise, copy)
        assert tidy(copy.region(exercise).text) == fix
    assert contents_of(Path(f"copies/{name}.1")) == before


@each_copy("unsolved")
def test_neither_an_old_fault_nor_an_old_starter_is_taken_for_a_fix(
    release, stage, name, keeps_ledger, capsys
):
    before = contents_of(unpack(release, stage, name, keeps_ledger))
    copy = my_copy(name)
    said = capsys.readouterr().out
    assert f"kept as copies/{name}.1" in said
    assert "are back" not in said
    assert "cannot be found" not in said
    assert not any(map(copy.is_begun, fixes_of(release, name)))
    assert contents_of(Path(f"copies/{name}.1")) == before


@pytest.mark.parametrize("keeps_ledger", [True, False])
def test_a_fix_comes_back_from_a_file_that_has_since_moved(keeps_ledger):
    folder, fixes = unpack(FIRST_WITH_A_LEDGER, "solved", "false-cast"), fixes_of(FIRST, "false-cast")
    (folder / "lab/engine/vocabulary.py").rename(folder / "lab/helper.py")
    places = json.loads((folder / LEDGER).read_text())["places"]
    places["fix-the-helper"]["file"] = "lab/helper.py"
    edit_json(folder / LEDGER, places=places)
    if not keeps_ledger:
        (folder / LEDGER).unlink()
    assert lines_in(my_copy("false-cast"), fixes) == fixes


def test_an_unmarked_fix_is_found_wherever_its_file_is_today():
    folder = unpack(FIRST, "solved", "bf16")
    for exercise, fix in fixes_of(FIRST, "bf16").items():
        assert tidy(earlier_copies.lines_of(exercise, folder, "lab/moved.py")) == fix


def test_a_backup_beside_the_file_is_not_taken_for_it():
    folder = unpack(FIRST_WITH_A_LEDGER, "solved", "chunked", keeps_ledger=False)
    unsolved = STAGES[FIRST_WITH_A_LEDGER]["unsolved"]["chunked/lab/models/chunked.py"]
    (folder / "lab/models/backup.py").write_text(unsolved)
    fixes = fixes_of(FIRST_WITH_A_LEDGER, "chunked")
    assert lines_in(my_copy("chunked"), fixes) == fixes


def test_a_fix_that_waits_in_the_ledger_outlasts_its_file():
    folder = unpack(FIRST_WITH_A_LEDGER, "restarted", "bf16")
    shutil.rmtree(folder / "lab/kernels")
    fixes = fixes_of(FIRST_WITH_A_LEDGER, "bf16")
    assert lines_in(my_copy("bf16"), fixes) == fixes


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_fix_that_cannot_be_found_is_named_and_the_others_come_back(release, capsys):
    folder, fixes = unpack(release, "solved", "bf16"), fixes_of(release, "bf16")
    (folder / "lab/kernels/loader.py").write_text("# I wrote it all again.\n")
    before, copy = contents_of(folder), my_copy("bf16")
    assert "The lines for choose-at-run-time cannot be found" in capsys.readouterr().out
    assert lines_in(copy, fixes) == fixes | {"choose-at-run-time": starter_lines("choose-at-run-time")}
    assert contents_of(Path("copies/bf16.1")) == before
