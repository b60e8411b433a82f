"""The memory in which the ranks on one machine meet to add up their results. See ops/all_reduce.cpp."""

import mmap
import os
import tempfile
from pathlib import Path

import torch

from lab.kernels.program import Call, Operand

SLOT_FLOATS = 1 << 16  # A quarter of a megabyte. No model's row is nearly as long.
LINE_INTEGERS = 32  # Each rank counts on a cache line of its own, and Apple's lines are 128 bytes.
_IN_MEMORY = Path("/dev/shm")


def _sizes(ranks: int) -> tuple[int, int]:
    return 4 * ranks * LINE_INTEGERS, 4 * 2 * ranks * SLOT_FLOATS


def create(ranks: int) -> Path:
    """A file for every rank to open. Delete it once they have: the memory then lasts as long as they do."""
    descriptor, name = tempfile.mkstemp(prefix="lab-ranks-", dir=_IN_MEMORY if _IN_MEMORY.is_dir() else None)
    with os.fdopen(descriptor, "wb") as file:
        file.write(
            bytes(sum(_sizes(ranks)))
        )  # Written, so that a full disk is an error now, not a crash later.
    return Path(name)


class Mailbox:
    """One rank's view of the shared memory. `rank` counts only those on this machine."""

    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        self.rank = rank
        with path.open("r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        arrivals, slots = memory.split(list(_sizes(ranks)))
        self._arrivals = Operand(arrivals.view(torch.int32).view(ranks, LINE_INTEGERS))
        self._slots = Operand(slots.view(torch.float32).view(2 * ranks, SLOT_FLOATS))

    def sum(self, out: Operand, x: Operand, addend: Operand | None) -> Call:
        shared = {"slots": self._slots, "arrivals": self._arrivals}
        return Call("all_reduce", out=out, x=x, addend=addend, **shared, rank=self.rank)
