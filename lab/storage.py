"""Files that users keep. Each is written whole or not at all, and carries a format version."""

import glob
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal, Self

import psutil
from pydantic import BaseModel, ConfigDict

from lab.errors import InputError

LARGEST_FILE = 4 << 20


def free_disk(folder: Path) -> int:
    """Free bytes on the disk that holds this folder, or would hold it."""
    return shutil.disk_usage(
        next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    ).free


def partial_beside(path: Path) -> Path:
    """A hidden name to write under until `path` is whole. What a killed writer left under one is removed."""
    start, end = f".{path.name[:100]}.", ".partial"
    # Unlike Path.glob, this never raises: a folder that cannot be used is for the write to report.
    for name in glob.glob(f"{glob.escape(start)}*{end}", root_dir=path.parent):  # noqa: PTH207
        left, writer = path.parent / name, name.removeprefix(start).removesuffix(end)
        # In a container, every run may have the same process id.
        if re.fullmatch("[0-9]{1,7}", writer) and (
            int(writer) == os.getpid() or not psutil.pid_exists(int(writer))
        ):
            shutil.rmtree(left, ignore_errors=True)
            with suppress(OSError):
                left.unlink()
    return path.parent / f"{start}{os.getpid()}{end}"


def write_whole(path: Path, content: str | bytes, last_check: Callable[[], None] = lambda: None) -> None:
    """`last_check` runs after the wait for the disk. If it raises, the file stays as it is."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    partial = partial_beside(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        last_check()
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another place, or free some space."
        ) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def unused_name(path: Path, separator: str = ".") -> Path:
    """The first of bf16.1, bf16.2, ... that is free; or of loader.1.py, loader.2.py, ..."""
    names = (path.with_name(f"{path.stem}{separator}{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    what: ClassVar[str]  # For messages: "FILE is not ...".
    format_version: Literal[1] = 1

    def save(self, path: str | Path) -> None:
        write_whole(Path(path), self.model_dump_json(indent=1) + "\n")

    @classmethod
    def parse(cls, data: bytes, source: object) -> Self:
        try:
            if len(data) > LARGEST_FILE:
                raise ValueError
            fields = json.loads(data)
            if (version := fields["format_version"]) == 1 or not isinstance(version, int):
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(f"{source} is not {cls.what}, or is damaged.") from None
        raise InputError(f"{source} has format version {version}, which this lab does not know. Update lab.")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with Path(path).open("rb") as file:
                return cls.parse(file.read(LARGEST_FILE + 1), path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
