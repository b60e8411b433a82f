"""A copy of `lab` with a fault patched into it, and the commands that run there."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from lab.course.faults.edits import read_source
from lab.course.faults.patches import apply_patch
from lab.course.faults.processes import Process, Server
from lab.course.faults.regions import Region, find_region, numbered
from lab.cpu import Cpu
from lab.paths import PACKAGE
from lab.storage import write_whole

BUILD_HOST = "build-host.txt"


def copy_package(package: Path, folder: Path) -> None:
    # An editor's lock file may be a link to nothing, so hidden files are left behind.
    shutil.copytree(package, folder / "lab", ignore=shutil.ignore_patterns("__pycache__", "_course", ".*"))


def environment_in(folder: Path) -> dict[str, str]:
    """For a process that starts in `folder`, and must import the `lab` that is there."""
    # An incident is about one model and one build, whatever the learner has chosen elsewhere.
    environment = {
        name: value for name, value in os.environ.items() if name not in ("LAB_MODEL", "LAB_VARIANT")
    }
    environment["LAB_BFLOAT16"] = "native"  # As in the incidents, the CPU's flags alone decide.
    # PYTHONPATH is split at colons, and has no way to quote one.
    environment["PYTHONPATH"] = "." if os.pathsep in str(folder) else str(folder)
    # No .pyc files: they are matched by time and size, and can miss a quick edit.
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    return environment


class Copy:
    """A folder with its own `lab/`. Commands run there use that source, and build its kernels."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    @property
    def sources(self) -> Path:
        """The kernels' C++."""
        return self.folder / "lab/kernels/csrc"

    def built_on(self, cpu: Cpu) -> None:
        """Describe the build machine, for a copy with the `build-host` patch."""
        description = f"Architecture: {cpu.architecture}\nFlags: {' '.join(sorted(cpu.features))}\n"
        write_whole(self.folder / BUILD_HOST, description)

    def region(self, name: str) -> Region:
        return find_region(name, self.folder / "lab")

    def show(self, name: str) -> None:
        """Print a region, under the name of its file."""
        region = self.region(name)
        print(f"{region.path.relative_to(self.folder)}\n{region.listing()}")

    def show_file(self, file: str) -> None:
        print(f"{file}\n{numbered(read_source(self.folder / file))}")

    def environment(self, **extra: str) -> dict[str, str]:
        return environment_in(self.folder) | extra

    def python(self, *arguments: str, **environment: str) -> Process:
        process = Process(arguments, self.folder, self.environment(**environment))
        process.wait()
        return process

    def lab(self, *arguments: str, **environment: str) -> Process:
        return self.python("-m", "lab", *arguments, **environment)

    def ask(self, *options: str, tokens: int = 6) -> Process:
        """Run `lab generate` on a prompt whose answer anyone can judge."""
        greedy = ["--temperature", "0", "--max-tokens", str(tokens)]
        return self.lab("generate", "The capital of France is", *greedy, *options)

    def serve(self, *options: str) -> Server:
        return Server(*options, folder=self.folder, environment=self.environment())


class TemporaryCopy(Copy):
    """A fresh copy outside the learner's folder. It is deleted when nothing refers to it."""

    def __init__(self, *patches: str, package: Path = PACKAGE) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="lab-")))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        copy_package(package, self.folder)
        for patch in patches:
            apply_patch(patch, self.folder)

    def run_script(self, script: str, *arguments: str) -> Process:
        write_whole(self.folder / "script.py", script)
        return self.python("script.py", *arguments)
