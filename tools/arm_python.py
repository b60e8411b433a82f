"""Unpacks an aarch64 Python, with torch and lab's other needs, to run under QEMU on x86 Debian.

    python tools/arm_python.py [--lessons]

leaves one launcher for each emulated CPU in .workshop/arm64/bin/. Nothing is installed on the machine.
With --lessons, it also has what the notebooks need.
"""

import compileall
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from lab.kernels.emulation import GUESTS

PROJECT = Path(__file__).resolve().parent.parent
HOME = PROJECT / ".workshop/arm64"
ROOT, SITE = HOME / "root", HOME / "site"

# The newest aarch64 wheel of torch that is a CPU build on pip's usual index. It is installed
# without its dependencies, because pip would work those out for x86, CUDA included.
TORCH, TORCH_NEEDS = "torch==2.9.1", ["fsspec", "networkx", "setuptools", "sympy", "typing-extensions"]
# JupyterLab, the pictures and the test client stay on the host.
HOST_ONLY = {"torch", "ipywidgets", "jupyterlab", "matplotlib", "openai"}


def unpack_debian_packages() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists", "archives"):
            Path(scratch, folder, "partial").mkdir(parents=True)
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "1",
            "Dir::Cache": scratch,
            "Dir::State::Lists": f"{scratch}/lists",
            "Dir::State::status": "/dev/null",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        wanted = ["python3", "libstdc++6", "libgomp1"]
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *wanted], check=True)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, ROOT], check=True)


def compile_standard_library() -> None:
    """Debian does this on installing. Left to the emulator, it takes many times as long.

    Bytecode is the same on every CPU. That of another version of Python is ignored.
    """
    compileall.compile_dir(ROOT / "usr/lib", quiet=2)


def install_wheels(requirements: list[str]) -> None:
    version = (ROOT / "usr/bin/python3").readlink().name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 37)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", f"--target={SITE}"]
    pip += [
        "--only-binary=:all:",
        f"--python-version={version}",
        "--platform=manylinux2014_aarch64",
        *platforms,
    ]
    subprocess.run([*pip, *requirements, *TORCH_NEEDS], check=True)
    subprocess.run([*pip, "--no-deps", TORCH], check=True)


def write_launchers() -> None:
    """Python takes its own path from argv[0], so with -0 its subprocesses come through here too."""
    (HOME / "bin").mkdir(exist_ok=True)
    for name in ("graviton2", "graviton3"):
        launcher = HOME / "bin" / name
        qemu = [*GUESTS[name].command(), "-L", ROOT, "-0", launcher, "-E", f"PYTHONHOME={ROOT}/usr"]
        path = shlex.quote(f"{PROJECT}:{SITE}")
        launcher.write_text(
            "#!/bin/sh\n"
            f"export CXX=aarch64-linux-gnu-g++ PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{path}\n"
            f"export QEMU_LD_PREFIX={shlex.quote(str(ROOT))}\n"  # For a QEMU that lesson 13 starts.
            # If one thread forks while another is in GLib's own allocator, QEMU's child waits for ever.
            "export G_SLICE=always-malloc\n"
            f'exec {shlex.join(map(str, [*qemu, ROOT / "usr/bin/python3"]))} "$@"\n'
        )
        launcher.chmod(0o755)


def main() -> None:
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    listed, left_out = project["dependencies"], HOST_ONLY
    if "--lessons" in sys.argv:  # They run under nbval.
        listed, left_out = listed + project["optional-dependencies"]["test"], {"torch", "jupyterlab"}
    requirements = [line for line in listed if Requirement(line).name not in left_out]
    stamp, contents = HOME / "ready", "\n".join([TORCH, *requirements])
    if not stamp.exists() or stamp.read_text() != contents:
        shutil.rmtree(HOME, ignore_errors=True)
        ROOT.mkdir(parents=True)
        unpack_debian_packages()
        compile_standard_library()
        install_wheels(requirements)
        stamp.write_text(contents)
    write_launchers()


if __name__ == "__main__":
    main()
