"""A rank's connections to the others: shared memory within its stage and machine, and gloo for the rest."""

import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroupGloo, TCPStore  # type: ignore[attr-defined]

from lab.engine.split.placement import Seat
from lab.errors import RankError
from lab.kernels.mailbox import Mailbox
from lab.models.part_model import Floats

# A step may take any time. It is the engine's `Watch` that notices a rank which has stopped answering.
_FOR_EVER = timedelta(days=365)
_TO_CONNECT = timedelta(minutes=2)


def rooms_of(seats: list[Seat]) -> list[list[int]]:
    """The ranks, by their place in `seats`, in groups that have the same stage and the same machine."""
    rooms: dict[tuple[int, str], list[int]] = {}
    for place, seat in enumerate(seats):
        rooms.setdefault((seat.part.stage, seat.node.id), []).append(place)
    return list(rooms.values())


def open_directory(host: str) -> TCPStore:
    """Where gloo's members learn each other's ports. Left to itself, it would listen on every address."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=_TO_CONNECT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class Links:
    """For the rank at `place` among `seats`."""

    def __init__(self, seats: list[Seat], place: int) -> None:
        self._place, self._everyone, self._part = place, len(seats), seats[place].part
        in_stage = [room for room in rooms_of(seats) if seats[room[0]].part.stage == self._part.stage]
        self._room = next(room for room in in_stage if place in room)
        self._speakers = [room[0] for room in in_stage]  # One rank speaks for each machine.
        self.spans_machines = len(in_stage) > 1
        self.mailbox: Mailbox | None = None
        self._gloo: Any = None

    def open_mailbox(self, path: Path) -> None:
        self.mailbox = Mailbox(path, self._room.index(self._place), len(self._room))

    def connect(self, own_host: str, directory: tuple[str, int]) -> None:
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()  # The only way to choose the address that it listens on.
        options._devices, options._timeout = [gloo.create_device(hostname=own_host)], _FOR_EVER
        store = TCPStore(*directory, timeout=_TO_CONNECT)
        self._gloo = gloo(store, self._place, self._everyone, options)

    def _exchange(self, sent: dict[int, Floats], received: dict[int, Floats]) -> None:
        """Start every transfer before waiting for any, or two ranks could each wait for the other."""
        try:
            transfers = [
                self._gloo.recv([torch.from_numpy(rows)], peer, 0) for peer, rows in received.items()
            ]
            transfers += [self._gloo.send([torch.from_numpy(rows)], peer, 0) for peer, rows in sent.items()]
            for transfer in transfers:
                transfer.wait()
        except RuntimeError as error:
            raise RankError(f"{self._part} lost its link to another rank") from error

    def receive_from_stage_before(self, rows: Floats) -> None:
        self._exchange({}, {self._place - self._part.ranks: rows})

    def send_to_next_stage(self, rows: Floats) -> None:
        self._exchange({self._place + self._part.ranks: rows}, {})

    def sum_between_machines(self, rows: Floats) -> None:
        """Replace this machine's subtotal: with the total in the rank that speaks for it, and zeros in the rest.

        gloo has a sum of its own, but its order depends on a number's place in the batch.
        """
        if self._place not in self._speakers:
            rows[:] = 0
            return
        terms = {speaker: rows.copy() for speaker in self._speakers}
        others = {speaker: term for speaker, term in terms.items() if speaker != self._place}
        self._exchange(dict.fromkeys(others, rows), others)
        rows[:] = sum(terms.values())
