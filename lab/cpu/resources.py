"""How many threads and how much memory this process may really use."""

import ctypes
import os
import re
import resource
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lab.errors import InputError

ROOT = Path("/")  # Where /proc and /sys are.
BIND = "VLLM_CPU_OMP_THREADS_BIND"
_memory_share: int | None = None  # Bytes, in a process that has been given a part of the machine.
_current_cpu = getattr(ctypes.PyDLL(None), "sched_getcpu", None)


@dataclass(frozen=True)
class Threads:
    """How many threads the kernels get, where they run, and why."""

    count: int
    reason: str = "as asked"
    # A CPU for each thread, or none. Left to itself, Linux often wakes a worker on the caller's core.
    cpus: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()  # What was asked for and could not be had.

    def __str__(self) -> str:
        noun = "thread" if self.count == 1 else "threads"
        return f"{self.count} {noun} ({self.reason})"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2: a limit may be on any."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (ROOT / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _cpu_quota() -> float | None:
    quotas = []
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max").split()
        words = words or [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        if all(word.isdecimal() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def one_for_each_core(cpus: set[int]) -> tuple[int, ...]:
    """The first of these CPUs on each physical core. Without sysfs, each CPU counts as a core."""
    cores: dict[object, int] = {}
    for cpu in sorted(cpus):
        cores.setdefault(
            _read(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu, cpu
        )
    return tuple(cores.values())


def _bound_threads(text: str, rank: int) -> Threads:
    """vLLM's syntax: `0-3,8`. It puts `|` between the lists of a machine's ranks."""
    parts = [
        re.fullmatch(r" *([0-9]{1,5})(?:-([0-9]{1,5}))? *", part) for part in text.split("|")[rank].split(",")
    ]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(ranges) < len(parts) or not all(ranges):
        raise InputError(f"{BIND} is {text!r}. Set it to a list of CPUs such as 0-3,8, or to auto or nobind.")
    listed, allowed = {cpu for cpus in ranges for cpu in cpus}, allowed_cpus()
    if not (cpus := tuple(sorted(listed & allowed))):
        raise InputError(
            f"{BIND} is {text!r}, but this process may use none of those CPUs. "
            f"Choose from {min(allowed)} to {max(allowed)}, or unset it."
        )
    notes: tuple[str, ...] = ()
    if len(cpus) < len(listed):
        notes = (f"{BIND} lists {len(listed)} CPUs, of which {len(cpus)} can be used here.",)
    return Threads(len(cpus), f"set by {BIND}", cpus, notes)


def choose_threads(rank: int = 0) -> Threads:
    """One thread for each physical core, or fewer under a limit. `rank` picks one of BIND's lists."""
    bind = os.environ.get(BIND) or "auto"
    if bind not in ("auto", "all", "nobind"):
        threads = _bound_threads(bind, rank)
    elif asked := os.environ.get("LAB_THREADS"):
        if not asked.isdecimal() or not 1 <= int(asked) <= 1024:
            raise InputError(f"LAB_THREADS is {asked!r}. Set it to a number from 1 to 1024, or unset it.")
        return Threads(int(asked), "set by LAB_THREADS")
    else:
        allowed = allowed_cpus()
        cpus, is_restricted = one_for_each_core(allowed), len(allowed) < (os.cpu_count() or 0)
        reason = (
            "one for each core in the CPU affinity mask" if is_restricted else "one for each physical core"
        )
        threads = Threads(len(cpus), reason, () if bind == "nobind" else cpus)
    quota = _cpu_quota()
    if quota is not None and quota < threads.count:
        count = max(1, int(quota))
        # Unless asked, stay unpinned: other containers would choose the same first few cores.
        pinned = threads.cpus[:count] if bind[0].isdecimal() else ()
        return Threads(count, f"the cgroup's quota is {quota:g} CPUs", pinned)
    return threads


def move_to(cpus: Collection[int]) -> None:
    """Hold the calling thread to these CPUs, where the system allows it."""
    if cpus and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # A CPU can go offline, and a cpuset can shrink.
            os.sched_setaffinity(0, cpus)


def is_on(cpus: Collection[int]) -> bool:
    """Whether the calling thread is on one of these CPUs at this moment. Only Linux can tell."""
    return _current_cpu is not None and _current_cpu() in cpus


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    before = allowed_cpus() if cpus else ()
    try:
        move_to(cpus)
        yield
    finally:
        move_to(before)


def keep_to_memory_share(size: int) -> None:
    """From here on, count no more than this as free: other processes are about to take the rest."""
    global _memory_share
    _memory_share = size


def free_memory() -> int:
    """Bytes that can be had without swapping. The page cache counts as free."""
    free = [int(psutil.virtual_memory().available)]
    if _memory_share is not None:
        free.append(_memory_share)
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            cached = sum(
                int(stats.get(f"total_{kind}", stats.get(kind, 0)))
                for kind in ("active_file", "inactive_file")
            )
            free.append(int(limit) - int(used) + cached)
    return max(0, min(free))


def address_limit() -> int | None:
    """What `ulimit -v` allows, in bytes. It counts memory that is only reserved, and mapped files."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def free_addresses() -> int | None:
    """Bytes that this process may still reserve, if there is a limit."""
    limit = address_limit()
    return None if limit is None else max(0, limit - int(psutil.Process().memory_info().vms))


def return_freed_memory() -> None:
    """glibc keeps freed memory for reuse. After loading a model, that can be as much as the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
