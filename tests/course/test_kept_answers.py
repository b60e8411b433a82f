"""Whatever was checked can be got back from the workspace. test_answers.py tests the checks themselves."""

import builtins
import json
import re
from contextlib import chdir

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from lab.course.exercises import answers, calls
from lab.course.exercises.catalogue import exercises
from lab.course.exercises.examiner import Outcome
from lab.course.faults.own_copy import my_copy
from lab.course.setup import workspace
from tests.course.cells import IN_A_COPY
from tests.released.releases import each_release, starters_of
from tests.support import lab

RIGHT = exercises()["find-slot"].solution
WRONG = RIGHT.replace("return table[position // 32]", "return position // 32")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell in IPython, as a kernel does. Its check has the result that is named."""
    (tmp_path / workspace.MARKER).write_text('{"format_version": 1}')
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setattr(InteractiveShell, "init_sys_modules", lambda _: None)  # pytest stays __main__.
    for name in ("display", "__IPYTHON__"):  # IPython adds these, and this takes them away afterwards.
        monkeypatch.setattr(builtins, name, None, raising=False)
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))

    def run_cell(cell, result):
        def examine(*_):
            if result == "interrupted":
                raise KeyboardInterrupt
            return Outcome(result)

        monkeypatch.setattr(calls, "examine", examine)
        with chdir(tmp_path):
            ran = shell.run_cell(cell)
        assert ran.success or result == "interrupted"

    return run_cell


def kept(folder, name):
    """Each file's blocks of code."""
    return {
        file.name: [code for _, code in re.findall(r"^(`{3,})\w+\n(.*?)\n\1$", file.read_text(), re.S | re.M)]
        for file in sorted((folder / "answers" / name).glob("*"))
    }


def test_every_attempt_is_kept_and_lab_check_names_the_last_right_one(run, tmp_path):
    for cell, result in [(WRONG, "wrong"), (RIGHT, "solved"), (RIGHT, "solved"), (WRONG, "wrong")]:
        run(cell, result)
    assert kept(tmp_path, "find-slot") == {
        "001-wrong.md": [WRONG.rstrip()],
        "002-solved.md": [RIGHT.rstrip()],
        "003-wrong.md": [WRONG.rstrip()],
    }
    assert (tmp_path / "answers/find-slot/002-solved.md").read_text().startswith("<!-- format_version: 1 -->")
    (tmp_path / "progress.json").write_text("damaged")
    assert lab("check", "8", "--workspace", tmp_path).stdout.splitlines() == [
        f"Each answer that you check is kept in {tmp_path / 'answers'}.",
        "  answers/find-slot/002-solved.md",
        "  answers/find-slot/003-wrong.md",
    ]
    assert str(tmp_path / "answers") in answers.describe(tmp_path)


@pytest.mark.parametrize("name", ["find-slot", "cache-size"])  # The second's function gets a wrapper.
def test_the_check_that_the_first_release_imports_keeps_answers_too(run, tmp_path, name):
    run(defines := "def mine(first, second):\n    return 1", "wrong")
    run(checks := f"from lab.course.exercises import check\n\ncheck({name!r}, mine)", "wrong")
    assert kept(tmp_path, name) == {"001-wrong.md": [checks, defines]}


def test_an_answer_is_kept_even_if_its_check_never_ends_or_takes_it_for_a_starter(run, tmp_path):
    run(RIGHT, "interrupted")
    run(no_return := RIGHT.replace("return ", ""), "not started")
    assert kept(tmp_path, "find-slot") == {
        "001-unchecked.md": [RIGHT.rstrip()],
        "002-wrong.md": [no_return.rstrip()],
    }


@pytest.mark.parametrize("name", ["find-slot", "scale", "cache-size", "fix-the-helper"])
def test_no_untouched_starter_is_kept(run, tmp_path, name):
    starter = exercises()[name].starter
    run(starter, "not started")
    run(f"# My note.\n{starter}", "not started")
    assert not list(tmp_path.glob("answers/*"))


@each_release
def test_no_released_starter_is_kept_however_it_has_been_reworded_since(run, tmp_path, release):
    run(
        "import numpy as np; from lab.course import check", "not started"
    )  # The first release's cells do not.
    for name, starter in starters_of(release).items():
        if name not in IN_A_COPY:
            run(starter, "not started")
    assert not list(tmp_path.glob("answers/*"))


def test_the_cells_that_an_answer_uses_are_kept_with_it(run, tmp_path):
    cells = [
        "import functools\n@functools.cache\ndef size():\n    return 32",
        "class Blocks:\n    def of(self, p):\n        return [p // size() for _ in '1'][0]",
        'def find(table, p):\n    """\n```\n"""\n    return table[Blocks().of(p)], p % 32',
        'from lab.course import check\ncheck("find-slot", functools.partial(find))',
    ]
    for cell in ["def unrelated(): ...", *cells]:
        run(cell, "solved")
    assert kept(tmp_path, "find-slot") == {"001-solved.md": cells[::-1]}


def test_cpp_from_another_cell_is_kept(run, tmp_path):
    run('source = "void scale() {}"', "wrong")
    run(cell := 'from lab.course import check\ncheck("scale", source)', "wrong")
    assert kept(tmp_path, "scale") == {"001-wrong.md": [cell, "void scale() {}"]}


def test_edits_to_a_copy_are_kept_though_the_cell_is_untouched(run, tmp_path):
    with chdir(tmp_path):
        region = my_copy("false-cast").region("fix-the-helper")
    region.path.write_text(edited := "import mine\n" + region.holding("    return 7"))
    run(exercises()["fix-the-helper"].starter, "wrong")
    region.path.write_text(edited.replace("endregion", "gone"))
    run(exercises()["fix-the-helper"].starter, "wrong")
    (lines, diff, _), (diff_alone, _) = kept(tmp_path, "fix-the-helper").values()
    assert lines == "    return 7"
    assert {"+import mine", "+    return 7"} <= set(diff.splitlines()) & set(diff_alone.splitlines())


def test_a_check_goes_on_when_its_answer_cannot_be_kept(run, tmp_path, capsys):
    (tmp_path / "answers").write_text("in the way")
    run(RIGHT, "solved")
    printed = capsys.readouterr().out
    assert "could not be kept" in printed
    assert "✓ Solved" in printed
    assert "answers" in answers.describe(tmp_path, "08-chunked-prefill")


def test_a_report_holds_no_answer(run, tmp_path):
    run(f"# my secret\n{RIGHT}", "solved")
    assert "my secret" in kept(tmp_path, "find-slot")["001-solved.md"][0]
    report = lab("report", "--workspace", tmp_path, "--output", "-").stdout
    assert json.loads(report)["progress"]["exercises"]["find-slot"]["solved"]
    assert "my secret" not in report
