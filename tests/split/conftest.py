"""Ranks as threads of this process. All is real but Ray: the cuts, the shared memory, gloo and the engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lab import LLM
from lab.cpu.resources import Threads
from lab.engine.split.links import Links, open_directory, rooms_of
from lab.engine.split.placement import Node, seats_on
from lab.kernels import mailbox
from lab.kernels.loader import NativeLibrary, build_fastest
from lab.models.part_model import PartModel


class RanksInThreads:
    def __init__(self, checkpoint, config, seats, built):
        self.stages, self.unfinished, self.most_in_flight = seats[0].part.stages, 0, 0
        self._threads = [ThreadPoolExecutor(1) for _ in seats]
        self.links = links = [Links(seats, place) for place in range(len(seats))]
        for room in rooms_of(seats):
            path = mailbox.create(len(room))
            for place in room:
                links[place].open_mailbox(path)
            path.unlink()
        if len(rooms_of(seats)) > 1:
            self._directory = open_directory("127.0.0.1")
            address = "127.0.0.1", self._directory.port
            with ThreadPoolExecutor(len(seats)) as together:
                list(together.map(lambda link: link.connect("127.0.0.1", address), links))
        how = config.dtype.chosen, config.quantization, config.capacity
        self.models = [
            PartModel(NativeLibrary(*built, Threads(1)), checkpoint, *how, seat.part, link)
            for seat, link in zip(seats, links, strict=True)
        ]

    def begin(self, chunks):
        def step(model):
            logits = model.forward(chunks)
            return None if logits is None else logits.copy()

        chunks = [chunk._replace(blocks=list(chunk.blocks)) for chunk in chunks]
        self.unfinished += 1
        self.most_in_flight = max(self.most_in_flight, self.unfinished)
        return [thread.submit(step, model) for thread, model in zip(self._threads, self.models, strict=True)]

    def finish(self, step):
        self.unfinished -= 1
        return np.hstack([logits for rank in step if (logits := rank.result(120)) is not None])

    def execute(self, chunks):
        return self.finish(self.begin(chunks))


@pytest.fixture(scope="session")
def built():
    return build_fastest()


@pytest.fixture
def split(monkeypatch, built):
    """`LLM`, split `ranks` by `stages`, on machines that have room for so many ranks each."""

    def load(model, ranks=1, stages=1, machines=(64,), **options):
        nodes = [Node(f"machine {index}", cpus, 1 << 40) for index, cpus in enumerate(machines)]
        monkeypatch.setattr(
            "lab.engine.split.placement.find_seats", lambda *asked: seats_on(nodes, *asked, 1)
        )
        monkeypatch.setattr("lab.engine.engine.Ranks", lambda *given: RanksInThreads(*given, built))
        return LLM(model, tensor_parallel_size=ranks, pipeline_parallel_size=stages, **options)

    return load
