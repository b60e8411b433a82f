"""The two parts of Jupyter's server that the course replaces: where kernels come from, and files."""

import asyncio
import base64
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from tornado.web import HTTPError

from lab.course.display import live
from lab.errors import InputError
from lab.storage import unused_name, write_whole

REPLACED = "replaced"


class CourseKernels(KernelSpecManager):
    """With no folders to search, `python3` is the Python that runs the server, whatever ~/.local holds."""

    def _kernel_dirs_default(self) -> list[str]:
        return []


class _StaleSaveError(HTTPError):
    """The file is no longer the version that a save was made from. Jupyter lets only an HTTPError through."""


class CourseFiles(AsyncLargeFileManager):
    """Writes each file whole, loses no version to a save, and opens no notebook with a dead widget.

    A save from jupyter_extensions/lab-saving has a `base_hash`: the version that it was made from. If the
    file has changed since then, the file stays, and the save is kept in replaced/.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._seen: dict[Path, str | None] = {}  # Each file's hash when a browser last read or wrote it.
        self._written: dict[Path, str] = {}  # The hash of each file's last save, whatever it holds by now.
        self._saving = asyncio.Lock()
        self._base_hash: str | None = None  # Of the save that holds the lock.

    async def get(self, path: str, content: bool = True, *others: Any, **options: Any) -> Any:
        if content:
            self._seen[self._file(path)] = self._hash_of(self._file(path))
        model = await super().get(path, content, *others, **options)  # type: ignore[no-untyped-call]
        if content and model["type"] == "notebook":
            live.drop_progress(model["content"])
            live.replace_dead_widgets(model["content"], {child.pid for child in psutil.Process().children()})
        return model

    async def save(self, model: dict[str, Any], path: str = "") -> Any:
        # A part of an upload, a folder, or a request that Jupyter will refuse.
        if "chunk" in model or model.get("type") == "directory" or "content" not in model:
            return await super().save(model, path)  # type: ignore[no-untyped-call]
        if model.get("type") == "notebook":
            live.drop_progress(model["content"])
        async with self._saving:
            self._base_hash = model.get("base_hash")
            try:
                saved = await super().save(model, path)  # type: ignore[no-untyped-call]
            except _StaleSaveError:
                return await self._answer_stale_save(path, _as_bytes(model))
            return saved | {"hash": self._written[self._file(path)], "hash_algorithm": self.hash_algorithm}

    async def _answer_stale_save(self, path: str, data: bytes) -> Any:
        file, reply = self._file(path), await self.get(path, content=False)
        # A browser that lost the reply to a save sends it again, and a cell may have written in between.
        if self._hash(data) in (self._hash_of(file), self._written.get(file)):
            return reply | self._get_hash(data)
        return reply | {"kept_as": self._keep(file, data)}

    # Jupyter's own two empty the file and then fill it, so a stop in between leaves nothing.
    async def _save_notebook(self, os_path: str, nb: Any, capture_validation_error: Any = None) -> None:
        self._write(Path(os_path), _notebook_bytes(nb, capture_validation_error))

    async def _save_file(self, os_path: str, content: str, format: str | None) -> None:
        self._write(Path(os_path), _as_bytes({"type": "file", "format": format, "content": content}))

    def _write(self, file: Path, data: bytes) -> None:
        self._guard_unseen_version(file)  # A save that is stale already need not touch the disk.
        target = file.resolve()  # A symbolic link stays a link.
        mode = target.stat().st_mode if target.exists() else None
        if mode is not None and not os.access(target, os.W_OK):
            raise HTTPError(403, "The file is read-only")
        # A busy disk can take a second, and a cell may write the file in that time.
        _write_or_refuse(target, data, last_check=lambda: self._guard_unseen_version(file))
        if mode is not None:
            with suppress(OSError):  # Some file systems have no modes.
                target.chmod(mode)
        self._written[file] = self._seen[file] = self._hash(data)

    def _guard_unseen_version(self, file: Path) -> None:
        """If the browser has not seen what the file holds, stop the save, or keep a copy of the file."""
        on_disk = self._hash_of(file)
        if on_disk is None or on_disk == (self._base_hash or self._seen.get(file, on_disk)):
            return
        if self._base_hash:
            raise _StaleSaveError
        self._keep(file, file.read_bytes())  # JupyterLab's own save: the learner chose to overwrite it.
        self._seen[file] = on_disk

    def _keep(self, file: Path, data: bytes) -> str:
        # Not beside the file, where a second .cpp would be compiled with the rest.
        kept = unused_name(Path(self.root_dir, REPLACED, file.name), "-")
        with suppress(OSError):  # The write then says what is wrong.
            kept.parent.mkdir(exist_ok=True)
        _write_or_refuse(kept, data)
        return f"{REPLACED}/{kept.name}"

    def _file(self, path: str) -> Path:
        return Path(self._get_os_path(path.strip("/")))  # type: ignore[no-untyped-call]

    def _hash(self, data: bytes) -> str:
        return self._get_hash(data)["hash"]

    def _hash_of(self, file: Path) -> str | None:
        try:
            return self._hash(file.read_bytes()) if file.is_file() else None
        except OSError:
            return None


def _write_or_refuse(file: Path, data: bytes, last_check: Callable[[], None] = lambda: None) -> None:
    try:
        write_whole(file, data, last_check)
    except InputError as error:
        # The tab shows this in a short note, and tries again each second. A 500 would fill the terminal.
        cause = getattr(error.__context__, "strerror", None) or str(error)
        raise HTTPError(409, cause) from None


def _notebook_bytes(notebook: Any, errors: Any = None) -> bytes:
    text: str = nbformat.writes(notebook, nbformat.NO_CONVERT, capture_validation_error=errors)
    return f"{text}\n".encode(errors="replace")


def _as_bytes(model: dict[str, Any]) -> bytes:
    """What the file would hold."""
    if model["type"] == "notebook":
        return _notebook_bytes(nbformat.from_dict(model["content"]))
    content: str = model["content"]
    if model.get("format") not in ("text", "base64"):
        raise HTTPError(400, "A file's format must be text or base64")
    return content.encode(errors="replace") if model["format"] == "text" else base64.b64decode(content)
