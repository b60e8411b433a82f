"""What a learner does off the straight path, and what becomes of their work."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from lab import LabError
from lab.course import broken_copy, check, my_copy
from lab.course.exercises.catalogue import exercises
from lab.course.faults import own_copy
from lab.course.faults.earlier_copies import UNMARKED
from lab.course.faults.incidents import COPIES
from lab.course.faults.regions import MARKER, source_files, tidy
from lab.course.faults.starters import copy_for, starter_lines
from lab.course.setup import workspace
from tests.course.cells import IN_A_COPY, outcome_of, run_cell
from tests.support import ROOT, edit_json, lab

FIX_3, LOADER = "choose-at-run-time", Path("copies/bf16/lab/kernels/loader.py")
RIGHT, WRONG = "    cpu = detect()", "    cpu = oops("
RELEASED_STARTERS = json.loads((ROOT / "tests/released/df624c5/starters.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit_in_editor(name, lines):
    region = my_copy(copy_for(name)).region(name)
    region.path.write_text(region.holding(lines))


def lines_in_file(name):
    return tidy(my_copy(copy_for(name)).region(name).text)


def released_copy(name):
    from lab.course.faults import Copy

    return Copy(f"copies/{name}", *COPIES[name])


@pytest.mark.parametrize("name", IN_A_COPY)
def test_an_untouched_cell_keeps_a_fix_made_in_the_editor(name, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.course.exercises.calls.check_for", lambda *_: False)
    edit_in_editor(name, "my fix")
    for _ in range(2):
        assert "are kept" in run_cell(exercises()[name].starter, tmp_path)
        assert lines_in_file(name) == "my fix"
    assert [path.name for path in Path("copies").iterdir()] == [copy_for(name)]


@pytest.mark.parametrize("folder", ["Workshop 10:30", "Mój kurs 课程 (1)"])
def test_the_editors_fix_is_what_is_checked_and_run_whatever_the_folder_is_called(
    folder, tmp_path, monkeypatch
):
    (tmp_path / folder).mkdir()
    monkeypatch.chdir(folder)
    edit_in_editor(FIX_3, RIGHT)
    assert outcome_of(FIX_3, exercises()[FIX_3].starter, tmp_path / folder)
    assert my_copy("bf16").python("-P", "-c", "import lab; print(lab.__file__)").output == "lab/__init__.py"
    assert Path("copies/bf16/lab/__init__.py").write_text("print('mine')")
    assert my_copy("bf16").python("-P", "-c", "import lab").output == "mine"


def test_a_failure_is_shown_on_a_copy_that_is_not_the_learners(tmp_path):
    edit_in_editor(FIX_3, RIGHT)
    broken = broken_copy("bf16")
    assert "build-host.txt" in broken.region(FIX_3).text
    assert not (folder := broken.folder).is_relative_to(tmp_path)
    del broken
    assert not folder.exists()


def test_a_stray_brace_goes_when_the_cell_is_corrected():
    table = starter_lines("half-case") + " // mine"
    my_copy("half").write("half-case", table)
    clean = (path := my_copy("half").region("half-case").path).read_text()
    my_copy("half").write("half-case", table + "\n};")
    assert path.read_text() != clean
    my_copy("half").write("half-case", table)
    assert path.read_text() == clean


@pytest.mark.parametrize("in_cell", [RIGHT, RIGHT + "  # changed too"])
def test_when_cell_and_file_differ_the_learner_chooses(in_cell, capsys):
    my_copy("bf16").write(FIX_3, RIGHT)
    edit_in_editor(FIX_3, WRONG)
    capsys.readouterr()
    my_copy("bf16").write(FIX_3, in_cell)
    said = capsys.readouterr().out
    assert "differ" in said
    assert lines_in_file(FIX_3) == WRONG
    exec("\n".join(line.strip() for line in said.splitlines() if "my_copy" in line))
    assert lines_in_file(FIX_3) == in_cell
    assert WRONG in Path("copies/bf16/replaced/loader.1.py").read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text(path.read_text().replace(f"# endregion: {FIX_3}", "")),
        lambda path: path.write_text(path.read_text() + f"# region: {FIX_3}\n"),
        lambda path: path.unlink(),
    ],
    ids=["lost", "doubled", "deleted"],
)
def test_damaged_markers_have_a_remedy_that_keeps_the_file(damage, capsys):
    my_copy("bf16")
    damage(LOADER)
    damaged = LOADER.read_text() if LOADER.exists() else None
    my_copy("bf16").write(FIX_3, RIGHT)
    said = capsys.readouterr().out
    assert "was not written" in said
    exec("\n".join(line.strip() for line in said.splitlines() if "my_copy" in line))
    my_copy("bf16").write(FIX_3, RIGHT)
    assert lines_in_file(FIX_3) == RIGHT
    assert damaged is None or Path("copies/bf16/replaced/loader.1.py").read_text() == damaged


def test_pasted_markers_and_an_editors_line_ends_do_no_harm():
    my_copy("bf16")
    LOADER.write_bytes(b"\xef\xbb\xbf" + LOADER.read_bytes().replace(b"\n", b"\r\n"))
    my_copy("bf16").write(FIX_3, f"    # region: {FIX_3}\n{RIGHT}  \n    # endregion: {FIX_3}\n")
    assert lines_in_file(FIX_3) == RIGHT


def test_a_right_answer_passes_while_another_exercise_is_broken():
    edit_in_editor(FIX_3, RIGHT)
    edit_in_editor("ask-the-library", "    if (")
    Path("copies/bf16/lab/kernels/csrc/ops/rms_norm.cpp").unlink()
    assert check(FIX_3, my_copy("bf16"))
    edit_in_editor(FIX_3, WRONG)
    assert (
        "SyntaxError"
        not in my_copy("bf16").with_only("ask-the-library").python("-c", "import lab.kernels.loader").output
    )


@contextmanager
def full_disk():
    """A limit on the size of a file stands in for it."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.usefixtures("capsys")  # Which captures to memory, and so escapes the limit.
@pytest.mark.parametrize(
    "action",
    [
        lambda copy: copy.write(FIX_3, RIGHT + " # 2"),
        lambda copy: copy.edit("lab/kernels/loader.py", RIGHT, WRONG),
        lambda copy: copy.restore(FIX_3),
        lambda copy: copy.start_again(),
    ],
    ids=["write", "edit", "restore", "start_again"],
)
def test_a_full_disk_leaves_the_old_file_whole_and_says_so_in_one_line(action):
    (copy := released_copy("bf16")).write(FIX_3, RIGHT)
    before = LOADER.read_text()
    with pytest.raises(LabError, match="Cannot") as caught, full_disk():
        action(copy)
    assert "\n".join(caught.value._render_traceback_()).count("\n") == 0
    assert LOADER.read_text() == before
    assert [path.name for path in Path("copies").iterdir()] == ["bf16"]


def test_starting_again_keeps_the_old_copy(tmp_path):
    workspace.prepare(tmp_path)
    edit_in_editor(FIX_3, RIGHT)
    my_copy("bf16").start_again()
    assert lines_in_file(FIX_3) == starter_lines(FIX_3)
    edit_in_editor(FIX_3, WRONG)
    assert lab("reset", "5").returncode == 0
    assert lines_in_file(FIX_3) == WRONG
    assert "kept as copies/bf16.2" in lab("reset", "5", "--copies").stdout
    assert lines_in_file(FIX_3) == starter_lines(FIX_3)
    for kept, lines in [("bf16.1", RIGHT), ("bf16.2", WRONG)]:
        assert lines in Path("copies", kept, "lab/kernels/loader.py").read_text()


def test_a_copy_of_an_older_engine_is_set_aside_and_its_fixes_carried_over(capsys):
    edit_in_editor(FIX_3, RIGHT)
    Path("copies/bf16/lab/errors.py").write_text("too old to import")
    edit_json(Path("copies/bf16", own_copy.LEDGER), kit="another")
    assert check(FIX_3, my_copy("bf16"))
    assert capsys.readouterr().out.count("kept as copies/bf16.1") == 1
    assert Path("copies/bf16.1/lab/errors.py").read_text() == "too old to import"


@pytest.mark.parametrize("name", IN_A_COPY)
def test_a_released_copy_has_its_fix_carried_over(name):
    """It has no ledger and no markers. Its fix lies between the two lines that its lesson quotes."""
    file, after, before = UNMARKED[name]
    assert f'after="{after}"' in RELEASED_STARTERS[name]
    assert f'before="{before}"' in RELEASED_STARTERS[name]
    folder = my_copy(copy_for(name)).folder
    (folder / own_copy.LEDGER).unlink()
    for path in source_files(folder):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if not MARKER.fullmatch(line)))
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(f"old\n{after}\nmy fix\n{before}\nold\n")
    assert lines_in_file(name) == "my fix"
    assert "my fix" in (folder.with_suffix(".1") / file).read_text()


@pytest.mark.parametrize("text", ["", '{"format_version": 2}'])
def test_a_ledger_that_is_not_understood_is_left_alone(text):
    edit_in_editor(FIX_3, RIGHT)
    (ledger := Path("copies/bf16", own_copy.LEDGER)).write_text(text)
    with pytest.raises(LabError, match="delete that file"):
        my_copy("bf16")
    assert ledger.read_text() == text
    ledger.unlink()
    assert lines_in_file(FIX_3) == RIGHT


@pytest.mark.parametrize("name", IN_A_COPY)
def test_a_released_lesson_run_again_shows_the_failure_and_then_brings_the_fix_back(name, tmp_path):
    copy = released_copy(copy_for(name))
    faulted, file = copy.region(name).text, copy.region(name).path.relative_to(copy.folder)
    edit_in_editor(name, "my fix")
    for _ in range(2):
        copy = released_copy(copy_for(name))
        assert copy.region(name).text == faulted
    names = dict.fromkeys(["DTYPES", "LOADER", "RMS_NORM", "CACHE", "HELPER", "CHUNKED"], file)
    names |= {"copy": copy, "careless": copy, "check": lambda *_: False}
    run_cell("import inspect\n" + RELEASED_STARTERS[name], tmp_path, names)
    assert lines_in_file(name) == "my fix"


def test_todays_solution_can_be_pasted_into_a_released_lesson(tmp_path):
    copy = released_copy("bf16")
    assert outcome_of(FIX_3, exercises()[FIX_3].solution, tmp_path)
    assert tidy(copy.region(FIX_3).text) == RIGHT
    assert [path.name for path in Path("copies").iterdir()] == ["bf16"]


def test_the_link_leads_to_the_file_even_through_a_linked_folder(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    Path("copies").symlink_to("elsewhere")
    html, _ = my_copy("bf16").link(FIX_3)._repr_html_()
    assert f'href="{LOADER}"' in html
    assert LOADER.is_file()
    shutil.rmtree("elsewhere/bf16")
    assert str(LOADER) in repr(my_copy("bf16").link(FIX_3))
