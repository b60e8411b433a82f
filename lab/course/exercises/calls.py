"""What the lessons' exercise cells call: `check`, `hint`, `solution` and `progress`."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from lab.course.display.waiting import waiting
from lab.course.exercises.answers import KeptAnswer
from lab.course.exercises.catalogue import exercise_named, lesson_named
from lab.course.exercises.examiner import Outcome, examine
from lab.course.exercises.held import is_held
from lab.course.exercises.records import FILE, Progress, Record, updating
from lab.course.setup import workspace
from lab.errors import InputError

_hints_shown: Counter[str] = Counter()


def _unsaved(error: InputError) -> None:
    print(f"Progress is not being saved. {error} To start a new record, move {FILE} aside.")


@contextmanager
def _record(name: str) -> Iterator[Record]:
    """A progress file that cannot be used is left alone, and does not stop the lesson."""
    try:
        with ExitStack() as stack:
            try:
                record = stack.enter_context(updating(workspace.here(), name))
            except InputError as error:
                _unsaved(error)
                record = Record()
            yield record
    except InputError as error:
        _unsaved(error)


def check(name: str, answer: object) -> Outcome:
    """Try a function, C++ text or a copy of lab, in another process. The result is true if it is right."""
    return check_for(sys._getframe(1), name, answer)


def check_for(caller: FrameType, name: str, answer: object) -> Outcome:
    """`caller` is the learner's cell, whose text is kept with the answer. A wrapper of `check` passes it on."""
    exercise = exercise_named(name)
    kept = KeptAnswer(workspace.here(), exercise, answer, caller)
    with waiting("Checking"):
        outcome = examine(exercise, answer)
    kept.settle(outcome.status)
    if outcome.printed:
        print(f"Your code printed:\n{outcome.printed}\n")
    if outcome:
        print(f"✓ Solved: {exercise.title}.")
    elif outcome.status == "unchecked":
        print(f"Not checked. {outcome.advice}")
    else:
        print("\n".join(filter(None, [f"Not yet. {outcome.advice}", outcome.detail])))
        or_solution = "" if is_held(exercise.lesson) else f' or solution("{name}")'
        print(f'For help, run hint("{name}"){or_solution} in a new cell.')
    if outcome.status in ("solved", "wrong"):
        with _record(name) as record:
            record.solved |= bool(outcome)
            if not record.solved:
                record.attempts += 1
            record.advice = "" if record.solved else outcome.advice
    return outcome


def ran_above(*names: str) -> bool:
    """Whether the notebook has these names, which earlier cells define. If not, it says what to run."""
    if missing := [name for name in names if not hasattr(sys.modules["__main__"], name)]:
        print(
            f"The rest of this cell needs {' and '.join(missing)} from the cells above. "
            "Choose Run > Run All Above Selected Cell, then run this cell again."
        )
    return not missing


def hint(name: str) -> None:
    """One more hint each time."""
    exercise = exercise_named(name)
    hints = exercise.hints
    with _record(name) as record:
        count = record.hints = _hints_shown[name] = min(max(record.hints, _hints_shown[name]) + 1, len(hints))
    for number, text in enumerate(hints[:count], 1):
        print(f"Hint {number} of {len(hints)}: {text}")
    if count < len(hints):
        print("Run this again for the next.")
    elif is_held(exercise.lesson):
        print("After these, ask your instructor.")
    else:
        print(f'After these, there is solution("{name}").')


def may_see_solution(name: str) -> bool:
    """Notes that it is seen, or says why not. One that an instructor holds back waits until it is solved."""
    exercise = exercise_named(name)
    with _record(name) as record:
        is_shown = record.solved or not is_held(exercise.lesson)
        record.saw_solution |= is_shown and not record.solved
    if not is_shown:
        print(f'Your instructor is holding this solution back until you have solved it. Try hint("{name}").')
    return is_shown


def solution(name: str) -> None:
    if may_see_solution(name):
        print(exercise_named(name).solution)


def progress(lesson: int | str | None = None) -> None:
    name = None if lesson is None else lesson_named(str(lesson)).stem
    try:
        print(Progress.of(workspace.here()).describe(name))
    except InputError as error:
        _unsaved(error)
