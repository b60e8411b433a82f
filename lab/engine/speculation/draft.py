"""Guesses with a smaller model, which has a KV cache of its own."""

from collections.abc import Mapping

import numpy as np

from lab.engine.cache import BlockPool
from lab.engine.executor import Executor
from lab.engine.params import SamplingParams
from lab.engine.sampler import Logits
from lab.engine.sequence import Sequence
from lab.engine.speculation.costs import StepCost
from lab.models.graph import Capacity
from lab.models.model import Chunk


def _chance(logits: Logits, token: int) -> float:
    return float(1 / np.exp(logits - logits[token]).sum())


class DraftProposer:
    """Runs the draft model greedily, a few tokens ahead of each answer.

    For each answer it keeps a shadow: a `Sequence` with the same tokens, and blocks in the draft's
    cache. A shadow falls behind while nobody asks for guesses, and catches up when someone does.
    """

    # A guess that the draft model itself doubts is its last: any after it would seldom be of use.
    least_chance = 0.4

    def __init__(self, executor: Executor, capacity: Capacity, vocabulary: int, prefix_caching: bool) -> None:
        self._executor, self._capacity, self._prefix_caching = executor, capacity, prefix_caching
        self._vocabulary = vocabulary  # The ids that both models have.
        self.cost = StepCost.measure(executor, capacity)
        self.reset()

    def reset(self) -> None:
        self.pool = BlockPool(self._capacity.blocks, self._prefix_caching)
        self.shadows: dict[Sequence, Sequence] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        # An answer without blocks has ended, or has been preempted.
        for sequence in [sequence for sequence in self.shadows if not sequence.blocks]:
            self.pool.release(self.shadows.pop(sequence))

        guesses: dict[Sequence, list[int]] = {}
        chunks: dict[Sequence, Chunk] = {}
        for sequence, count in wanted.items():
            if shadow := self._ready_shadow(sequence, count):
                guesses[sequence] = []
                chunks[sequence] = self._catch_up(shadow, leaving=self._capacity.tokens // len(wanted))

        while chunks:
            logits = self._executor.execute(list(chunks.values()))[:, : self._vocabulary]
            following = {}
            for (sequence, chunk), row in zip(chunks.items(), logits, strict=True):
                token = int(row.argmax())
                guesses[sequence].append(token)
                if len(guesses[sequence]) < wanted[sequence] and _chance(row, token) >= self.least_chance:
                    following[sequence] = Chunk([token], chunk.start + len(chunk.tokens), chunk.blocks, 1)
            chunks = following

        # Only real tokens count as computed. The guesses' keys and values will be overwritten.
        for sequence in guesses:
            shadow = self.shadows[sequence]
            self.pool.advance(shadow, len(shadow.tokens) - shadow.computed)
        return guesses

    def _ready_shadow(self, sequence: Sequence, count: int) -> Sequence | None:
        """The answer's shadow, with blocks for `count` guesses. None if the draft model cannot follow."""
        length = len(sequence.tokens) + count - 1  # The last guess is never read by the draft model.
        shadow = self.shadows.get(sequence)
        new_tokens = sequence.tokens[shadow.computed :] if shadow else sequence.tokens
        if length > self._capacity.context or max(new_tokens) >= self._vocabulary:
            return None
        if shadow is None:
            shadow = self.shadows[sequence] = Sequence([], SamplingParams(), sequence.detokenizer)
            shadow.tokens = sequence.tokens  # The same list, so it grows with the answer.
            self.pool.reuse_prefix(shadow)
        return shadow if self.pool.grow(shadow, length) else None

    def _catch_up(self, shadow: Sequence, leaving: int) -> Chunk:
        """Compute a shadow's tokens until at most `leaving` remain, and return those as a chunk."""
        while len(shadow.tokens) - shadow.computed > leaving:
            start = shadow.computed
            tokens = shadow.tokens[start : min(start + self._capacity.tokens, len(shadow.tokens) - 1)]
            self._executor.execute([Chunk(tokens, start, shadow.blocks, logits=0)])
            self.pool.advance(shadow, len(tokens))
        return Chunk(shadow.tokens[shadow.computed :], shadow.computed, shadow.blocks, logits=1)
