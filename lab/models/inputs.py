"""What a step is given, and how it reaches the ops."""

from collections.abc import Sequence
from typing import NamedTuple

from lab.kernels.abi import BLOCK
from lab.models.graph import Graph


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # The position of the first token; those before it are in the cache.
    blocks: Sequence[int]
    logits: int  # How many of the last tokens need logits.


class Inputs:
    """numpy views of a graph's inputs: a step makes no call to torch, whose threads would fight ours."""

    def __init__(self, g: Graph) -> None:
        self._graph = g
        self._by_token = [operand.tensor.numpy() for operand in (g.tokens, g.positions, g.slots, g.owners)]
        self._sampled, self._tables = g.sampled.tensor.numpy(), g.block_tables.tensor.numpy()

    def fill(self, chunks: Sequence[Chunk]) -> None:
        """Lay the chunks end to end."""
        rows: list[tuple[int, int, int, int]] = []
        sampled: list[int] = []
        for owner, chunk in enumerate(chunks):
            self._tables[owner, : len(chunk.blocks)] = chunk.blocks
            rows += [
                (token, position, chunk.blocks[position // BLOCK] * BLOCK + position % BLOCK, owner)
                for position, token in enumerate(chunk.tokens, chunk.start)
            ]
            sampled += range(len(rows) - chunk.logits, len(rows))
        self._graph.by_token.resize(len(rows))
        self._graph.by_sample.resize(len(sampled))
        for array, column in zip(self._by_token, zip(*rows, strict=True), strict=True):
            array[: len(rows)] = column
        self._sampled[: len(sampled)] = sampled
