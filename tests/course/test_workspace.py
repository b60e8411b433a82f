import asyncio
import errno
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import nbformat
import psutil
import pytest
from tornado.web import HTTPError

from lab import LabError
from lab.course.setup import jupyter, workspace
from lab.course.setup.jupyter_managers import CourseFiles
from tests.support import status_of


def test_lessons_arrive_clean_and_never_replace_the_learners(tmp_path):
    first, second, *_ = added = workspace.prepare(tmp_path)
    assert [path.name for path in added] == [path.name for path in workspace.lessons()]
    assert not any(cell.get("outputs") for cell in nbformat.read(first, as_version=4).cells)
    first.write_text("my work")
    second.unlink()
    assert workspace.prepare(tmp_path) == [second]
    assert first.read_text() == "my work"
    assert json.loads((tmp_path / workspace.MARKER).read_text()) == {"format_version": 1}


@pytest.mark.parametrize(("marker", "complaint"), [('{"format_version": 2}', "newer lab"), ("", "damaged")])
def test_a_workspace_that_is_not_understood_is_left_alone(tmp_path, marker, complaint):
    (tmp_path / workspace.MARKER).write_text(marker)
    with pytest.raises(LabError, match=complaint):
        workspace.prepare(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_file_is_not_a_workspace(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LabError, match="Name another folder"):
        workspace.prepare(tmp_path / "file")


def test_the_glossary_stays_current_until_the_learner_writes_in_it(tmp_path, monkeypatch, caplog):
    workspace.prepare(folder := tmp_path / "workspace")
    theirs, kits = folder / "glossary.md", tmp_path / "glossary.md"
    assert theirs.read_text().startswith((workspace.NOTEBOOKS / "glossary.md").read_text())
    monkeypatch.setattr(workspace, "NOTEBOOKS", tmp_path)
    kits.write_text("second\n")
    workspace.prepare(folder)
    second = theirs.read_text()
    assert second.startswith("second\n")
    kits.write_text("third\n")
    caplog.set_level("INFO", "lab")
    for edited in (second + "my note", "my note " + second, "a glossary of my own", ""):
        theirs.write_text(edited)
        workspace.prepare(folder)
        assert theirs.read_text() == edited
    assert caplog.text.count("Rename it") == 4


def test_saving_over_a_file_that_changed_behind_the_editor_keeps_both(tmp_path):
    files, file = CourseFiles(root_dir=str(tmp_path)), tmp_path / "op.cpp"
    file.write_text("as opened")
    os.utime(file, (0, 0))
    asyncio.run(files.get("op.cpp"))
    file.write_text("from a cell")
    asyncio.run(files.get("op.cpp", content=False))  # JupyterLab looks before it saves.
    for text in ("typed", "typed more"):
        asyncio.run(files.save({"type": "file", "format": "text", "content": text}, "op.cpp"))
    assert file.read_text() == "typed more"
    assert {kept.name: kept.read_text() for kept in (tmp_path / "replaced").iterdir()} == {
        "op-1.cpp": "from a cell"
    }


def save(files, text, name="op.cpp", **fields):
    return asyncio.run(files.save({"type": "file", "format": "text", "content": text, **fields}, name))


def test_a_save_goes_only_over_the_version_that_it_was_made_from(tmp_path):
    files, file = CourseFiles(root_dir=str(tmp_path)), tmp_path / "op.cpp"
    first = save(files, "first")["hash"]
    second = save(files, "second", base_hash=first)["hash"]
    assert second == asyncio.run(files.get("op.cpp", content=False, require_hash=True))["hash"]
    assert save(files, "second", base_hash=first)["hash"] == second  # Sent again, since the reply was lost.
    assert not (tmp_path / "replaced").exists()
    file.write_text("from a cell")
    kept = save(files, "third", base_hash=second)["kept_as"]
    assert (file.read_text(), (tmp_path / kept).read_text()) == ("from a cell", "third")


def kept_texts(folder):
    return [kept.read_text() for kept in sorted(folder.glob("replaced/*"))]


@pytest.mark.parametrize(
    ("names_its_base", "in_the_file", "kept"),
    [(True, "from a cell", "typed"), (False, "typed", "from a cell")],  # JupyterLab's own save overwrites.
)
def test_a_write_that_comes_while_a_save_waits_for_the_disk_is_not_lost(
    tmp_path, monkeypatch, names_its_base, in_the_file, kept
):
    def a_cell_writes(_):
        monkeypatch.undo()
        file.write_text("from a cell")

    files, file = CourseFiles(root_dir=str(tmp_path)), tmp_path / "op.cpp"
    first = save(files, "first")["hash"]
    monkeypatch.setattr(os, "fsync", a_cell_writes)
    save(files, "typed", **({"base_hash": first} if names_its_base else {}))
    assert (file.read_text(), kept_texts(tmp_path)) == (in_the_file, [kept])
    assert not list(tmp_path.glob(".*.partial"))


def test_a_save_that_is_sent_again_after_a_cells_write_is_no_conflict(tmp_path):
    files, file = CourseFiles(root_dir=str(tmp_path)), tmp_path / "op.cpp"
    first = save(files, "first")["hash"]
    second = save(files, "second", base_hash=first)["hash"]
    save(files, "another file", "other.cpp")
    file.write_text("from a cell")
    reply = save(files, "second", base_hash=first)
    assert (reply["hash"], "kept_as" in reply) == (second, False)
    assert (file.read_text(), kept_texts(tmp_path)) == ("from a cell", [])

    file.write_text("first")  # After a reset, the same typing is a new save.
    save(files, "second", base_hash=first)
    assert file.read_text() == "second"


def test_a_save_that_is_sent_again_to_the_next_server_writes_nothing(tmp_path):
    files = CourseFiles(root_dir=str(tmp_path))
    first = save(files, "first")["hash"]
    second = save(files, "second", base_hash=first)["hash"]
    inode = (tmp_path / "op.cpp").stat().st_ino
    assert save(CourseFiles(root_dir=str(tmp_path)), "second", base_hash=first)["hash"] == second
    assert ((tmp_path / "op.cpp").stat().st_ino, kept_texts(tmp_path)) == (inode, [])


@pytest.mark.parametrize("kind", ["notebook", "file"])
def test_a_file_is_whole_all_through_a_save_and_after_one_that_fails(tmp_path, monkeypatch, kind):
    def disk_is_full(_):
        during.append(file.read_text())
        raise OSError(errno.ENOSPC, "No space left on device")

    files, file, during = CourseFiles(root_dir=str(tmp_path)), tmp_path / "work.ipynb", []
    file.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_is_full)
    monkeypatch.setattr(files, "check_and_sign", lambda *_: None)  # It writes in the user's home.
    with pytest.raises(HTTPError) as refusal:
        save(files, nbformat.v4.new_notebook() if kind == "notebook" else "new", file.name, type=kind)
    assert refusal.value.log_message == "No space left on device"  # What the tab is told.
    assert (during, file.read_text(), list(tmp_path.iterdir())) == (["old"], "old", [file])


def test_a_folder_is_made_even_if_its_request_has_content(tmp_path):
    reply = save(CourseFiles(root_dir=str(tmp_path)), [], "notes", type="directory")
    assert (reply["type"], (tmp_path / "notes").is_dir()) == ("directory", True)


def test_a_save_keeps_a_files_mode_and_a_link_to_it(tmp_path):
    (script := tmp_path / "run.sh").touch(0o700)
    (link := tmp_path / "link.sh").symlink_to(script)
    save(CourseFiles(root_dir=str(tmp_path)), "new", link.name)
    assert (link.is_symlink(), script.read_text(), script.stat().st_mode & 0o777) == (True, "new", 0o700)


def test_there_is_no_tunnel_without_ssh(monkeypatch):
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    assert jupyter.tunnel_command(8888) is None


def test_start_opens_jupyterlab_on_loopback_behind_its_token_with_the_courses_kernel(tmp_path):
    old_kernel = tmp_path / "jupyter/kernels/python3/kernel.json"
    old_kernel.parent.mkdir(parents=True)
    old_kernel.write_text(
        json.dumps({"argv": ["/deleted/python"], "display_name": "Old", "language": "python"})
    )
    env = os.environ | {"SSH_CONNECTION": "127.0.0.1 50000 127.0.0.2 2222", "USER": "me", "LOGNAME": "me"}
    env |= {"JUPYTER_PATH": str(tmp_path / "jupyter"), "JUPYTER_CONFIG_DIR": str(tmp_path / "settings")}
    command = [sys.executable, "-m", "lab", "start", tmp_path / "my course"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            printed = ""
            while "token=" not in printed:
                printed += (line := process.stdout.readline())
                assert line, printed
            port, token = re.search(r"http://127.0.0.1:(\d+)/lab\S+token=(\w+)", printed).groups()
            assert f"ssh -N -L {port}:127.0.0.1:{port} -p 2222 me@127.0.0.2\n" in printed
            lesson = f"http://127.0.0.1:{port}/api/contents/{workspace.lessons()[0].name}"
            assert status_of(f"{lesson}?token={token}") == 200  # At the first try.
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/api/kernelspecs/python3?token={token}") as answer:
                assert json.load(answer)["spec"]["argv"][0] == sys.executable
            assert not list(tmp_path.glob("settings/**/*.json*"))
            assert status_of(lesson) == 403
            sockets = psutil.Process(process.pid).net_connections()
            assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
            assert jupyter.choose_port(None)[0] != int(port)
        finally:
            process.send_signal(signal.SIGTERM)


def test_learners_who_start_at_once_get_different_ports():
    with ThreadPoolExecutor(30) as learners:
        claims = list(learners.map(jupyter.choose_port, [None] * 30))
    assert len({port for port, _ in claims}) == 30
    with pytest.raises(LabError, match="not free"):
        jupyter.choose_port(claims[0][0])
    for _, claim in claims:
        claim.close()
