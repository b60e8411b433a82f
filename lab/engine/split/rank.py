"""What runs in each of a split model's processes. Ray makes an actor of it."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.cpu.resources import Threads, move_to
from lab.cpu.sharing import threads_of_rank
from lab.engine.config import Config
from lab.engine.split.links import Links, open_directory
from lab.engine.split.placement import Seat
from lab.kernels import mailbox
from lab.kernels.loader import load
from lab.models.checkpoint import Checkpoint
from lab.models.part import Part
from lab.models.part_model import Floats, PartModel


@dataclass(frozen=True)
class Report:
    """What a rank loaded, and where."""

    part: Part
    weight_bytes: int
    variant: str
    threads: Threads
    host: str
    process: int

    def __str__(self) -> str:
        layers, heads = self.part.layers, self.part.heads
        return (
            f"{self.part}: layers {layers[0]}-{layers[-1]}, heads {heads[0]}-{heads[-1]}, "
            f"{self.weight_bytes / 1e6:,.0f} MB of weights; {self.variant} kernels, {self.threads}; "
            f"process {self.process} at {self.host}"
        )


class Rank:
    """From `take_seat` on, the engine calls these in order, and then `step` for as long as it runs."""

    def ping(self) -> None:
        """Answered on a thread of its own, even in the middle of a step."""

    def reach(self, other: Any) -> None:
        """Return once a ping has gone from here to another rank, and back."""
        import ray

        ray.wait([other.ping.options(concurrency_group="ping").remote()])

    def take_seat(self, seats: list[Seat], place: int) -> None:
        from ray.util import get_node_ip_address

        self._seat = seat = seats[place]
        os.environ.update(seat.environment)
        self._threads = threads_of_rank(seat.index, seat.neighbours, seat.reserved_cpus or None)
        move_to(self._threads.cpus)  # Before it touches any memory, so that all of it is on its NUMA node.
        self._host, self._links = get_node_ip_address(), Links(seats, place)

    def create_mailbox(self, ranks: int) -> Path:
        self._mailbox = mailbox.create(ranks)
        return self._mailbox

    def open_mailbox(self, path: Path) -> None:
        self._links.open_mailbox(path)

    def unlink_mailbox(self) -> None:
        self._mailbox.unlink()

    def open_directory(self) -> tuple[str, int]:
        self._directory = open_directory(self._host)
        return self._host, self._directory.port

    def connect(self, directory: tuple[str, int]) -> None:
        self._links.connect(self._host, directory)

    def load(self, model: str, trust_remote_code: bool, revision: str | None, config: Config) -> Report:
        library, part = load(threads=self._threads), self._seat.part
        checkpoint = Checkpoint(model, trust_remote_code, revision)
        self._model = PartModel(
            library, checkpoint, config.dtype.chosen, config.quantization, config.capacity, part, self._links
        )
        weight_bytes = self._model.graph.weight_bytes
        return Report(part, weight_bytes, library.variant.name, self._threads, self._host, os.getpid())

    def step(self, chunks: bytes) -> Floats | None:
        logits = self._model.forward(pickle.loads(chunks))
        return None if logits is None else logits.copy()  # The next step may begin before Ray has sent them.
