"""Decides whose tokens go into each step: continuous batching, with chunked prefill.

There are no prefill steps and decode steps. Each sequence has some tokens that are not in the cache
yet (a whole prompt, or the one just sampled), and a step takes as many as its budget allows.
"""

import math

from lab.engine.cache import BlockPool
from lab.engine.line import Line
from lab.engine.sequence import Sequence
from lab.models.graph import Capacity


class Plan:
    """A step being filled: who is in it, and what is left of its budgets."""

    def __init__(self, capacity: Capacity) -> None:
        self.batch: list[tuple[Sequence, int]] = []
        self.seats_left = capacity.sequences
        self.tokens_left = capacity.tokens
        # A row of logits scores every possible next token. That is large, so rows have a budget of their own.
        self.logit_rows_left = capacity.logit_rows

    @property
    def has_room(self) -> bool:
        return self.seats_left > 0 and self.tokens_left > 0 and self.logit_rows_left > 0

    def add(self, sequence: Sequence) -> None:
        """Take as many of a sequence's uncomputed tokens as the budgets allow."""
        uncomputed = len(sequence.tokens) - sequence.computed
        # Usually only the last token needs logits. A request for the prompt's log-probabilities needs
        # them for every token, so a long one is split even without chunked prefill.
        without_logits = max(0, sequence.first_needing_logits - sequence.computed)
        tokens = min(uncomputed, self.tokens_left, without_logits + self.logit_rows_left)
        self.batch.append((sequence, tokens))
        self.seats_left -= 1
        self.tokens_left -= tokens
        self.logit_rows_left -= max(0, tokens - without_logits)


class Scheduler:
    """Shares steps and cache blocks between sequences, in the order of their `Line`.

    A `running` sequence is in the latest step, or in an earlier one that is still in a pipeline.
    All the others are `waiting`.
    """

    def __init__(self, pool: BlockPool, capacity: Capacity) -> None:
        self.pool, self.capacity = pool, capacity
        self.running: list[Sequence] = []
        self.in_flight: dict[Sequence, object] = {}  # In a pipeline, the step that each is waiting for.
        self.preemptions = 0
        self.prefix_queries = self.prefix_hits = 0  # Prompt tokens looked for in the cache, and found.
        self._line = Line()
        self._queued: set[Sequence] = set()
        self._holders: set[Sequence] = set()  # Those that have been given cache blocks.
        self._followers: set[Sequence] = set()  # Those whose prompt another is computing for them.

    @property
    def waiting(self) -> set[Sequence]:
        return self._queued.difference(self.running)

    @property
    def is_idle(self) -> bool:
        return not self._queued

    def add(self, sequence: Sequence) -> None:
        self._line.add(sequence)
        self._queued.add(sequence)
        self._followers.update(sequence.followers)

    def remove(self, sequence: Sequence) -> None:
        self._line.remove(sequence)
        self._queued.remove(sequence)
        self.in_flight.pop(sequence, None)
        self._followers.difference_update([sequence, *sequence.followers])
        sequence.followers = []  # If it still had any, they compute the prompt themselves.
        if sequence in self.running:
            self.running.remove(sequence)
        self._release(sequence)

    def schedule(self, steps_in_flight: int = 1) -> list[tuple[Sequence, int]]:
        """The next step: each sequence in it, and how many of its tokens to compute."""
        plan = Plan(self.capacity)
        if steps_in_flight > 1:  # Leave some for the other steps, or the stages would take turns to be idle.
            ready = len(self._queued) - len(self._followers)
            plan.seats_left = min(plan.seats_left, max(1, math.ceil(ready / steps_in_flight)))
        for sequence in self._line:
            if not plan.has_room:
                break
            if sequence in self._followers or sequence in self.in_flight:
                continue
            place = self._continue if sequence in self._holders else self._admit
            if not place(sequence, plan):
                break  # Nobody overtakes it, or a long prompt could wait for ever.
            plan.add(sequence)
        self.running = [*self.in_flight, *(sequence for sequence, _ in plan.batch)]
        return plan.batch

    def share_prompt(self, leader: Sequence) -> list[Sequence]:
        """Give a prompt that has just been computed to the other answers to it, and return those."""
        followers = [
            follower
            for follower in leader.followers
            if follower in self._queued and follower not in self._holders and not follower.output
        ]
        self._followers.difference_update(leader.followers)
        leader.followers = []
        for follower in followers:
            self.pool.share_full_blocks(leader, follower)
            follower.prompt_logprobs = leader.prompt_logprobs
            self._holders.add(follower)
        return followers

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        """Give a sequence blocks for its whole prompt, or none: half would only be thrown away."""
        self.pool.reuse_prefix(sequence)  # The blocks of an earlier prompt that began the same way.
        if not self._continue(sequence, plan):
            self.pool.release(sequence)  # Hand back the prefix.
            return False
        self._holders.add(sequence)
        if self.pool.prefix_caching and not sequence.output:
            self.prefix_queries += sequence.prompt_length
            self.prefix_hits += sequence.computed
        return True

    def _continue(self, sequence: Sequence, plan: Plan) -> bool:
        """Find blocks for a sequence's uncomputed tokens. False if it has to wait.

        When the cache is full, the last in line is preempted: it loses its blocks, and is computed again
        later. The first always fits, since the context is no longer than the cache. So it always advances.
        """
        uncomputed = len(sequence.tokens) - sequence.computed
        if not self.capacity.chunked and uncomputed > plan.tokens_left:
            return False
        while not self.pool.grow(sequence, len(sequence.tokens)):
            behind = self._holders - {sequence, *self.in_flight} - {planned for planned, _ in plan.batch}
            if not behind:
                return False
            self._release([other for other in self._line if other in behind][-1])
            self.preemptions += 1
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        self._holders.discard(sequence)
