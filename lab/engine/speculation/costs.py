"""Decides how many guesses are worth their time. It changes the speed, and never an answer."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lab.engine.executor import Executor
from lab.kernels.abi import BLOCK
from lab.models.graph import Capacity
from lab.models.model import Chunk


@dataclass(frozen=True)
class StepCost:
    """One model's roofline on this machine, in seconds."""

    read: float  # To read the weights, which a step does once however many rows it has.
    row: float  # To do one row's arithmetic.

    def seconds(self, rows: int) -> float:
        # The roofline says the larger of the two. A real one has a rounded corner, as this has.
        return math.hypot(self.read, rows * self.row)

    @classmethod
    def measure(cls, executor: Executor, capacity: Capacity) -> "StepCost":
        """Time a step of one row and one of many. It writes to the cache, so call it before any request."""

        def fastest(rows: int, tries: int) -> float:
            times = []
            for _ in range(tries):
                start = time.perf_counter()
                executor.execute([Chunk(tokens=[0] * rows, start=0, blocks=[0], logits=rows)])
                times.append(time.perf_counter() - start)
            return min(times)

        many = min(BLOCK, capacity.logit_rows, capacity.context)
        slow, quick = fastest(many, tries=2), fastest(1, tries=4)
        # Solve seconds(1) = quick and seconds(many) = slow.
        row_squared = min(max(slow**2 - quick**2, 0) / max(many**2 - 1, 1), quick**2)
        return cls(read=math.sqrt(quick**2 - row_squared), row=math.sqrt(row_squared))


@dataclass
class Luck:
    """How one answer's recent guesses fared. A guess after a wrong one is never tried, and does not count."""

    right: float = 0
    tried: float = 0

    HOPE = 0.7  # The chance assumed before any evidence. It counts as two guesses.
    MEMORY = 0.95  # Evidence fades with each step, so an answer that has stopped guessing tries again.

    @property
    def chance(self) -> float:
        return (self.right + 2 * self.HOPE) / (self.tried + 2)

    def record(self, guessed: int, accepted: int) -> None:
        self.right = self.right * self.MEMORY + accepted
        self.tried = self.tried * self.MEMORY + min(accepted + 1, guessed)


# region: worthwhile-guesses
def worthwhile(
    chances: Sequence[float], limits: Sequence[int], rows: int, room: int, model: StepCost, proposer: StepCost
) -> list[int]:
    """The number of guesses for each answer that gives the most tokens a second.

    The step has `rows` without them, and `room` for more. An answer's third guess is of use only if
    all three are right, so it is worth its chance cubed. Take guesses in order of worth, and keep
    the best point on the way.
    """
    offers = [
        (chance**depth, depth, answer)
        for answer, (chance, limit) in enumerate(zip(chances, limits, strict=True))
        for depth in range(1, limit + 1)
    ]
    offers = sorted(offers, key=lambda offer: -offer[0])[:room]

    best_rate, best_count = rows / model.seconds(rows), 0
    tokens, deepest, guessing = float(rows), 0, set()
    for count, (worth, depth, answer) in enumerate(offers, 1):
        tokens += worth
        deepest = max(deepest, depth)
        guessing.add(answer)
        # A draft model takes a step of its own for each level of depth.
        rate = tokens / (model.seconds(rows + count) + deepest * proposer.seconds(len(guessing)))
        if rate > best_rate:
            best_rate, best_count = rate, count

    counts = [0] * len(chances)
    for _, _, answer in offers[:best_count]:
        counts[answer] += 1
    return counts
    # endregion: worthwhile-guesses
