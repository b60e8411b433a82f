"""Adds guessed tokens to a step, and keeps those that the model would have chosen anyway.

A step that reads all the weights for one token can compute a few more rows in nearly the same time:

    row   token in the step   sampled from its logits
    0     sat  (real)         on     as guessed, so row 1 is of use
    1     on   (a guess)      the    not as guessed: the step ends, with "on the"
    2     a    (a guess)      never sampled
    3     mat  (a guess)      never sampled

Each row is sampled exactly as it would be without guessing: one after another, with the same penalties,
grammar and random numbers. A guess decides only whether the next row, already computed, is of any use.
That row has the same bits in any batch, so the answer cannot change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from lab.engine.cache import BlockPool
from lab.engine.pool_sampler import Draw
from lab.engine.sequence import Sequence
from lab.engine.speculation.costs import Luck, StepCost, worthwhile
from lab.models.graph import Capacity
from lab.models.model import Chunk


class Proposer(Protocol):
    """Whatever can guess. A wrong guess costs time, and nothing else."""

    cost: StepCost  # Of guessing one token further.

    def propose(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """For each answer, at most the wanted number of tokens that may come next."""

    def reset(self) -> None:
        """Forget every sequence."""


@dataclass
class GuessCounts:
    """Totals since the engine started."""

    drafts: int = 0  # Times that an answer had guesses in a step.
    drafted: int = 0
    accepted: int = 0


class Speculator:
    """Fills the spare rows of a step with guesses, and judges them afterwards."""

    def __init__(self, proposer: Proposer, most: int, cost: StepCost, capacity: Capacity) -> None:
        self.proposer, self.most, self.cost, self._capacity = proposer, most, cost, capacity
        self.counts = GuessCounts()
        self._luck: WeakKeyDictionary[Sequence, Luck] = WeakKeyDictionary()
        self.guesses: dict[Sequence, list[int]] = {}  # Those of the step in hand,
        self.accepted: dict[Sequence, int] = {}  # and how many of each answer's have proved right.

    def with_guesses(self, planned: Mapping[Sequence, Chunk], pool: BlockPool) -> dict[Sequence, Chunk]:
        """The chunks, some of them longer. Guesses take only what the scheduler has left, and preempt nobody."""
        for sequence, accepted in self.accepted.items():
            self._luck[sequence].record(len(self.guesses.get(sequence, ())), accepted)

        chunks = dict(planned)
        # Answers that are under way, and whose chunk reaches their end.
        answers = [
            sequence
            for sequence, chunk in chunks.items()
            if chunk.logits and len(sequence.tokens) > sequence.prompt_length
        ]
        counts = self._counts(answers, list(chunks.values()))
        wanted = {sequence: count for sequence, count in zip(answers, counts, strict=True) if count}
        self.accepted, self.guesses = dict.fromkeys(answers, 0), {}

        for sequence, guesses in self.proposer.propose(wanted).items():
            if guesses and pool.grow(sequence, len(sequence.tokens) + len(guesses)):
                chunk = chunks[sequence]
                chunks[sequence] = chunk._replace(tokens=[*chunk.tokens, *guesses], logits=1 + len(guesses))
                self.guesses[sequence] = guesses
                self.counts.drafts += 1
                self.counts.drafted += len(guesses)
        return chunks

    # region: accept-guesses
    def confirmed(self, draws: list[Draw], pool: BlockPool) -> list[Draw]:
        """After these draws were made: the next row, for each answer that drew the token that was guessed."""
        following = []
        for sequence, row in draws:
            if sequence not in self.guesses:
                continue
            untried = self.guesses[sequence][self.accepted[sequence] :]
            if not untried or untried[0] != sequence.tokens[-1] or sequence.error:
                continue
            self.accepted[sequence] += 1
            self.counts.accepted += 1
            if not sequence.finish_reason:
                pool.advance(sequence, 1)  # The step has already put this token's key and value in the cache.
                following.append(Draw(sequence, row + 1))
        return following
        # endregion: accept-guesses

    def _counts(self, answers: list[Sequence], chunks: list[Chunk]) -> list[int]:
        capacity = self._capacity
        rows, logit_rows = sum(len(chunk.tokens) for chunk in chunks), sum(chunk.logits for chunk in chunks)
        room = min(capacity.tokens - rows, capacity.logit_rows - logit_rows)
        chances = [self._luck.setdefault(sequence, Luck()).chance for sequence in answers]
        limits = [self._limit(sequence) for sequence in answers]
        return worthwhile(chances, limits, rows, room, self.cost, self.proposer.cost)

    def _limit(self, sequence: Sequence) -> int:
        """A step yields one token more than its right guesses, and they must all fit the answer."""
        longest = self._capacity.context
        if sequence.params.max_tokens is not None:
            longest = min(longest, sequence.prompt_length + sequence.params.max_tokens)
        return min(self.most, longest - len(sequence.tokens) - 1)
