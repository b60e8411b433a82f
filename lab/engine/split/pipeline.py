"""Keeps a step in each stage of a pipeline, so that no stage waits for the others.

    stage 0:  A  B  A  B  A        A and B are steps with different answers in them. An answer's next
    stage 1:     A  B  A  B  A     token needs its last, so one answer alone gets no faster.

Every stage runs the steps in the same order. So a step finds in the cache all that earlier ones wrote, even
if they have not come back yet, and a block can be given away while its last owner is still in flight.
"""

from collections import deque
from collections.abc import Sequence as ListOf
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lab.engine.executor import chunk_of
from lab.engine.sampler import Logits
from lab.engine.scheduler import Scheduler
from lab.engine.sequence import Sequence
from lab.models.model import Chunk


class Stages(Protocol):
    """An executor that can begin a step before the last has finished."""

    stages: int

    def begin(self, chunks: ListOf[Chunk]) -> Any: ...

    def finish(self, step: Any) -> Logits: ...


@dataclass(eq=False)
class _Flight:
    chunks: dict[Sequence, Chunk]
    step: Any


class Pipeline:
    """Stands in for the scheduling and the running in `Engine.step`."""

    def __init__(self, executor: Stages, scheduler: Scheduler) -> None:
        self._executor, self._scheduler = executor, scheduler
        self._flights: deque[_Flight] = deque()

    def _fill(self) -> None:
        executor, scheduler = self._executor, self._scheduler
        while len(self._flights) < executor.stages and (batch := scheduler.schedule(executor.stages)):
            chunks = {sequence: chunk_of(sequence, count) for sequence, count in batch}
            flight = _Flight(chunks, executor.begin(list(chunks.values())))
            self._flights.append(flight)
            for sequence, count in batch:
                if chunks[sequence].logits:
                    scheduler.in_flight[sequence] = flight
                else:  # The middle of a prompt has no result to wait for, so its next chunk can follow at once.
                    scheduler.pool.advance(sequence, count)

    def finish_a_step(self) -> tuple[dict[Sequence, Chunk], Logits]:
        """The oldest step's chunks that are waited for, and their logits."""
        self._fill()
        if not self._flights:
            return {}, np.empty((0, 0), np.float32)
        flight, in_flight = self._flights.popleft(), self._scheduler.in_flight
        logits = self._executor.finish(flight.step)
        # An answer may have been aborted, or paused, since this step began.
        wanted = {
            sequence: chunk for sequence, chunk in flight.chunks.items() if in_flight.get(sequence) is flight
        }
        for sequence in wanted:
            del in_flight[sequence]
        is_wanted = [
            sequence in wanted for sequence, chunk in flight.chunks.items() for _ in range(chunk.logits)
        ]
        return wanted, logits if all(is_wanted) else logits[is_wanted]
