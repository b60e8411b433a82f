"""Stands between the engine and the model: chunks in, logits out.

The engine decides what a step holds. An executor knows where the weights and the KV cache are.
"""

from collections import abc
from typing import Protocol

from lab.engine.config import Config
from lab.engine.sampler import Logits
from lab.engine.sequence import Sequence
from lab.kernels.loader import Library
from lab.models.checkpoint import Checkpoint
from lab.models.model import Chunk, Model


def chunk_of(sequence: Sequence, count: int) -> Chunk:
    """A sequence's next `count` uncomputed tokens."""
    start, end = sequence.computed, sequence.computed + count
    logit_rows = max(0, end - max(start, sequence.first_needing_logits))
    return Chunk(sequence.tokens[start:end], start, sequence.blocks, logit_rows)


class Executor(Protocol):
    """Whatever can run a step."""

    def execute(self, chunks: abc.Sequence[Chunk]) -> Logits:
        """Add one or more chunks to the KV cache, and return the rows of logits they ask for, in order.

        The next call may overwrite those rows.
        """


class LocalExecutor:
    """Runs the whole model in this process."""

    def __init__(self, library: Library, checkpoint: Checkpoint, config: Config) -> None:
        self.model = Model(library, checkpoint, config.dtype.chosen, config.quantization, config.capacity)

    def execute(self, chunks: abc.Sequence[Chunk]) -> Logits:
        return self.model.forward(chunks)
