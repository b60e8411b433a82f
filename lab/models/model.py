"""A loaded model: a batch of tokens in, logits out, in one call to C++."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lab.cpu.resources import return_freed_memory
from lab.kernels.loader import Library
from lab.kernels.ops import Ops
from lab.kernels.program import Program
from lab.models.architectures import architecture_of
from lab.models.buffers import assign_buffers
from lab.models.checkpoint import Checkpoint
from lab.models.graph import Capacity, Graph
from lab.models.inputs import Chunk, Inputs

__all__ = ["Chunk", "Model"]

# Loading uses torch's threads. A forked child does not have them, and would wait for them for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Model:
    """A checkpoint's weights and KV cache in this process, and the program that runs a step on them."""

    def __init__(
        self,
        library: Library,
        checkpoint: Checkpoint,
        dtype: str,
        quantization: str | None,
        capacity: Capacity,
    ) -> None:
        g = self.graph = Graph(Ops(library), checkpoint, getattr(torch, dtype), quantization, capacity)
        self.logits = architecture_of(checkpoint).define(g, checkpoint.config)
        assign_buffers(g.calls, outputs=[self.logits])
        self.program = Program(library, g.calls)
        checkpoint.close()
        return_freed_memory()
        self._inputs = Inputs(g)
        self._logits: NDArray[np.float32] = self.logits.tensor.numpy()

    def prepare(self, chunks: Sequence[Chunk]) -> None:
        """Lay the chunks end to end in the graph's inputs."""
        self._inputs.fill(chunks)

    def forward(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """The logits that the chunks asked for, in order. The next step overwrites them."""
        self.prepare(chunks)
        self.program.run()
        return self._logits[: self.logits.rows]
