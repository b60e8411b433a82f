"""Ranks as threads of this process. All is real but Ray: the cuts, the shared memory, gloo and the engine."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lab import LLM
from lab.cpu.resources import Threads
from lab.engine.split.communicator import Communicator, local_groups, open_store
from lab.engine.split.placement import Node, place_on
from lab.engine.split.ray_executor import RayExecutor
from lab.engine.split.shard_model import ShardModel
from lab.kernels import mailbox
from lab.kernels.loader import NativeLibrary, build_fastest
from lab.models.inputs import Chunk


class RanksInThreads(RayExecutor):
    def __init__(self, checkpoint, config, placements, built):
        self.stages, self.unfinished, self.most_in_flight = placements[0].shard.stages, 0, 0
        self._threads = [ThreadPoolExecutor(1) for _ in placements]
        self.communicators = communicators = [
            Communicator(placements, rank) for rank in range(len(placements))
        ]
        for group in local_groups(placements):
            path = mailbox.create(len(group))
            for rank in group:
                communicators[rank].open_mailbox(path)
            path.unlink()
        if len(local_groups(placements)) > 1:
            self._store = open_store("127.0.0.1")
            address = "127.0.0.1", self._store.port
            with ThreadPoolExecutor(len(placements)) as together:
                list(
                    together.map(
                        lambda communicator: communicator.connect("127.0.0.1", address), communicators
                    )
                )
        self.models = [
            ShardModel(NativeLibrary(*built, Threads(1)), checkpoint, config, placement.shard, communicator)
            for placement, communicator in zip(placements, communicators, strict=True)
        ]

    def begin(self, chunks):
        def step(model):
            logits = model.forward(chunks)
            return None if logits is None else logits.copy()

        chunks = [Chunk(c.tokens, c.start, list(c.blocks), c.logit_rows) for c in chunks]
        self.unfinished += 1
        self.most_in_flight = max(self.most_in_flight, self.unfinished)
        return [thread.submit(step, model) for thread, model in zip(self._threads, self.models, strict=True)]

    def finish(self, step):
        self.unfinished -= 1
        return np.hstack([logits for rank in step if (logits := rank.result(120)) is not None])


@pytest.fixture(scope="module", autouse=True)
def _leave_no_gloo_as_garbage():
    """Its destructor joins its threads. A later test's forked child has none, and would crash collecting it."""
    yield
    gc.collect()


@pytest.fixture(scope="session")
def built():
    return build_fastest()


@pytest.fixture
def split(monkeypatch, built):
    """`LLM`, split `ranks` by `stages`, on machines that have room for so many ranks each."""

    def load(model, ranks=1, stages=1, machines=(64,), **options):
        nodes = [Node(f"machine {index}", cpus, 1 << 40) for index, cpus in enumerate(machines)]
        monkeypatch.setattr(
            "lab.engine.split.loading.place_on_cluster", lambda *asked: place_on(nodes, *asked, 1)
        )
        monkeypatch.setattr(
            "lab.engine.split.loading.RayExecutor", lambda *given: RanksInThreads(*given, built)
        )
        return LLM(model, tensor_parallel_size=ranks, pipeline_parallel_size=stages, **options)

    return load
