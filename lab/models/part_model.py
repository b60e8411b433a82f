"""One rank's part of a model, loaded: it runs a step together with the other ranks."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lab.cpu.resources import return_freed_memory
from lab.kernels.loader import Library
from lab.kernels.mailbox import Mailbox
from lab.kernels.ops import Ops
from lab.kernels.program import Program
from lab.models.architectures import architecture_of
from lab.models.buffers import Result, assign_buffers
from lab.models.checkpoint import Checkpoint
from lab.models.graph import Capacity
from lab.models.inputs import Chunk, Inputs
from lab.models.part import Part
from lab.models.part_graph import BETWEEN_MACHINES, PartGraph

Floats = NDArray[np.float32]


class Links(Protocol):
    """How a rank reaches the others."""

    mailbox: Mailbox | None
    spans_machines: bool  # Whether its own stage does.

    def receive_from_stage_before(self, rows: Floats) -> None: ...

    def send_to_next_stage(self, rows: Floats) -> None: ...

    def sum_between_machines(self, rows: Floats) -> None: ...


def _rows(result: Result) -> Floats:
    rows: Floats = result.tensor.numpy()[: result.rows]
    return rows


class PartModel:
    """As `Model`, but a stage before the last has no logits, and a rank has those of its own tokens."""

    def __init__(
        self,
        library: Library,
        checkpoint: Checkpoint,
        dtype: str,
        quantization: str | None,
        capacity: Capacity,
        part: Part,
        links: Links,
    ) -> None:
        self.part, self._links = part, links
        whole = Ops(library), checkpoint, getattr(torch, dtype), quantization, capacity
        g = self.graph = PartGraph(*whole, part, links.mailbox, links.spans_machines)
        self._received, self._result = g.keep_to_stage(
            architecture_of(checkpoint).define(g, checkpoint.config)
        )
        assign_buffers(g.calls, outputs=[self._result])
        checkpoint.close()
        return_freed_memory()
        self._inputs = Inputs(g)

        # Within a machine, a step is still one call to C++. It comes back to Python only for the network.
        self._actions = []
        for needs_network, calls in groupby(g.calls, lambda call: call.op == BETWEEN_MACHINES):
            if needs_network:
                self._actions += [partial(self._sum_between_machines, call["x"]) for call in calls]
            else:
                self._actions.append(partial(Program(library, list(calls)).run))

    def _sum_between_machines(self, term: Result) -> None:
        if term.rows:
            self._links.sum_between_machines(_rows(term))

    def _with_own_numbers(self, chunk: Chunk) -> Chunk:
        """Its tokens as rows of this rank's table, whose last row is the zeros."""
        ours = self.part.vocabulary
        return chunk._replace(tokens=[t - ours.start if t in ours else len(ours) for t in chunk.tokens])

    def forward(self, chunks: Sequence[Chunk]) -> Floats | None:
        self._inputs.fill([self._with_own_numbers(chunk) for chunk in chunks])
        if self._received:
            self._links.receive_from_stage_before(_rows(self._received))
        for action in self._actions:
            action()
        if self.part.is_last_stage:
            return _rows(self._result)[:, : len(self.part.vocabulary)]
        self._links.send_to_next_stage(_rows(self._result))
        return None
