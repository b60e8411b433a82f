"""What released lessons call things, and where those things are. No other file knows these names.

A lesson in a learner's workspace is never rewritten, so it goes on importing the modules, and quoting
the lines of source, of the release that it came with. The lines that its exercises quote are in
faults/earlier_copies.py, since a learner's old copy is read by them too.
"""

import sys
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lab.errors import InputError
from lab.paths import PACKAGE

if TYPE_CHECKING:
    from lab.course.faults.regions import Region

# Each released module of lab.course, and the modules that hold its names.
MODULES = {
    "bit_flipper": ["display.bit_flipper"],
    "catalogue": ["exercises.catalogue"],
    "checks": ["exercises.checks"],
    "diagrams": ["display.diagrams"],
    "doctor": ["setup.doctor"],
    "emulated": ["faults.emulated"],
    "examiner": ["exercises.examiner"],
    "exercises": ["exercises.calls"],
    "faults": ["faults.copies"],
    "gallery": ["display.gallery"],
    "incidents": ["faults.incidents"],
    "jupyter": ["setup.jupyter"],
    "own_matmul": ["cells.own_matmul"],
    "plots": ["display.plots"],
    "prepare": ["setup.prepare"],
    "processes": ["faults.processes"],
    "progress": ["exercises.records"],
    "snippets": ["cells.snippets"],
    "source": ["faults.edits", "cells.binaries", "faults.earlier_copies"],
    "step_viewer": ["display.step_viewer"],
    "style": ["display.style"],
    "tether": ["faults.tether"],
    "waiting": ["display.waiting"],
    "widgets": ["display.widgets"],
    "workspace": ["setup.workspace"],
}
RENAMED = {("gallery", "gallery"): "cpu_gallery"}

# The text by which released lessons find source to show: a file's name and a piece of a line, and its region.
SHOWN = {
    ("avx512.h", "Vec multiply_add"): "multiply-add-avx512",
    ("dtype.h", "narrow<BFloat16>"): "narrow-to-bfloat16",
    ("dtypes.py", "def choose_dtype"): "choose-dtype",
    ("loader.py", "def build_best"): "build-best",
    ("neon.h", "One shift makes floats"): "widen-on-neon",
    ("neon.h", "Vec multiply_add"): "multiply-add-neon",
    ("reshape_and_cache.cpp", "extern const Kernel"): "cache-table",
    ("reshape_and_cache.cpp", "pool.for_each_row"): "cache-loop",
    ("rms_norm.cpp", "// T is the dtype"): "rms-norm",
    ("rms_norm.cpp", "Vec squares"): "careless-squares",
    ("rms_norm.cpp", "extern const Kernel"): "rms-norm-table",
    ("scalar.h", "Vec multiply_add"): "multiply-add-scalar",
    ("vec.h", "The compiler defines these"): "native-bfloat16",
}


def _shown_region(path: Path, anchor: str) -> "Region | None":
    """A released anchor's region, if the source has it: some regions come only with a fault."""
    from lab.course.faults.regions import find_region, region_in

    if not (name := SHOWN.get((path.name, anchor))):
        return None
    if not path.exists():  # The file has moved, and the region with it.
        return find_region(name, next((folder for folder in path.parents if folder.name == "lab"), PACKAGE))
    return region_in(path, name) if f"region: {name}" in path.read_text() else None


def excerpt(path: Path, start: str = "", end: str | None = None) -> str:
    """From the first line that holds `start`, through the next that begins with `end`; numbered."""
    from lab.course.faults.regions import numbered

    if region := _shown_region(path, start):
        return region.listing()
    lines = path.read_text().splitlines()
    first = next((i for i, line in enumerate(lines) if start in line), None)
    if first is None:
        raise InputError(f"{path.name} has no line with {start!r}. Has it been edited?")
    later = (i for i in range(first + 1, len(lines)) if end is not None and lines[i].startswith(end))
    last = first if end == "" else next(later, len(lines) - 1)
    return numbered("\n".join(lines[first : last + 1]), first + 1)


def _exercise_at(path: Path, anchor: str) -> str | None:
    """The exercise whose lines a released lesson writes after this anchor."""
    from lab.course.faults.earlier_copies import UNMARKED

    names = {(Path(anchors.file).name, anchors.after): name for name, anchors in UNMARKED.items()}
    return names.get((path.name, anchor))


@cache
def _copy_class() -> type:
    from lab.course.faults.earlier_copies import split_at
    from lab.course.faults.edits import read_source, replace_once, rewrite
    from lab.course.faults.own_copy import OwnCopy
    from lab.course.faults.patches import apply_patch
    from lab.cpu import detect

    class Copy(OwnCopy):
        """A copy whose source is found by its text.

        A released lesson shows a failure and then fixes it in the same folder. So each run from the top
        needs a fresh copy, and each of the learner's fixes comes back when the lesson reaches it.
        """

        def __init__(self, folder: str | Path, *patches: str) -> None:
            super().__init__(folder, *patches)
            if kept := self.renew(keep_fixes=True):
                print(f"Your earlier copy is kept as {Path(kept).name}.")
                print("Each fix that you made in it comes back when you run its exercise's cell.")

        def apply(self, patch: str) -> None:
            apply_patch(patch, self.folder)

        def show(self, file: str, start: str = "", end: str | None = None) -> None:
            print(f"{file}\n{excerpt(self.folder / file, start, end)}")

        def edit(self, file: str, old: str, new: str) -> None:
            print(replace_once(self.folder / file, old, new))

        def put(self, file: str, text: str, after: str, before: str) -> None:
            path = self.folder / file
            name = _exercise_at(path, after)
            if name == "ask-the-library":  # The cell after it changes the build machine, and leaves it so.
                self.built_on(detect().without_bfloat16())
            if name and self.answers(name):
                self.write(name, text)
            else:
                head, _, tail = split_at(read_source(path), after, before)
                print(rewrite(path, head + text.strip("\n") + "\n" + tail))

    return Copy


def _check(name: str, answer: Any) -> Any:
    """The released lesson 6 knows no head_dim, so its function gets each model's sizes without one."""
    from lab.course.exercises.calls import check_for
    from lab.course.exercises.checks import is_a_starter

    @wraps(answer)  # So that the answer's own text is found, and kept.
    def priced_without_head_dim(config: dict[str, int], bytes_each: int) -> Any:
        sizes = dict(config)
        if head_size := sizes.pop("head_dim", None):
            sizes["hidden_size"] = head_size * sizes["num_attention_heads"]
        return answer(sizes, bytes_each)

    cell = sys._getframe(1)
    if name != "cache-size" or not callable(answer) or is_a_starter(answer):
        return check_for(cell, name, answer)
    return check_for(cell, name, priced_without_head_dim)


def _look_up(module: str, name: str) -> Any:
    if (module, name) == ("exercises", "check"):
        return _check
    if (module, name) == ("faults", "Copy"):
        return _copy_class()
    if (module, name) == ("source", "excerpt"):
        return excerpt
    # Python asks a package for a name before it looks for a file, and tools ask every module for dunders.
    is_submodule = (PACKAGE / "course" / module / f"{name}.py").exists() or name == "checks"
    if not is_submodule and not name.startswith("__"):
        for home in MODULES[module]:
            names = vars(import_module(f"lab.course.{home}"))
            if (new_name := RENAMED.get((module, name), name)) in names:
                return names[new_name]
    raise AttributeError(f"module 'lab.course.{module}' has no attribute {name!r}")


def register() -> None:
    """Make each released module importable. Nothing behind one is loaded until a name is asked of it."""
    for name in MODULES:
        full_name = f"lab.course.{name}"
        if name in ("exercises", "faults"):
            module = import_module(full_name)  # A package has this name.
        else:
            module = sys.modules[full_name] = ModuleType(full_name)
        vars(module)["__getattr__"] = partial(_look_up, name)


def old_module(name: str) -> ModuleType:
    """For `from lab.course import workspace`, and the like."""
    if name not in MODULES:
        raise AttributeError(f"module 'lab.course' has no attribute {name!r}")
    return sys.modules[f"lab.course.{name}"]
