"""What a load test asks for: its prompts, the length of its answers, and when each request arrives."""

import random
from dataclasses import dataclass

from lab.paths import ASSETS

Prompt = str | list[int]

PROMPT_WORDS, NEW_TOKENS, REQUESTS = 32, 32, 48
_COMMON_IDS = range(32, 256)  # Every vocabulary has these, so a server's need not be known.


@dataclass(frozen=True)
class Traffic:
    """The user's `prompts`; else random ones, of `input_len` tokens or of a few words."""

    prompts: tuple[str, ...] = ()
    input_len: int | None = None
    output_len: int = NEW_TOKENS
    temperature: float = 0

    def draw(self, count: int) -> list[Prompt]:
        """The user's prompts come in order, and round again. Random ones are new, so no cache can help."""
        if self.prompts:
            return [self.prompts[index % len(self.prompts)] for index in range(count)]
        if self.input_len:
            return [random.choices(_COMMON_IDS, k=self.input_len) for _ in range(count)]
        words = (ASSETS / "sample.txt").read_text().split()
        return [" ".join(random.choices(words, k=PROMPT_WORDS)) for _ in range(count)]

    def __str__(self) -> str:
        if self.prompts:
            prompts = f"prompts from a file of {len(self.prompts):,}"
        elif self.input_len:
            prompts = f"random prompts of {self.input_len:,} tokens"
        else:
            prompts = f"random prompts of {PROMPT_WORDS} words"
        return f"{prompts}, answers of {self.output_len:,} tokens, temperature {self.temperature:g}"


def arrivals(rate: float, count: int, seed: int) -> list[float]:
    """When each request comes, in seconds from the start, if users do not wait for one another.

    That is a Poisson process. Given how many arrive in a period, each falls anywhere in it with equal
    chance. Drawing them so keeps the clumps and lulls, and makes even a short run's rate the one asked for.
    """
    chance = random.Random(seed)
    return sorted(chance.random() * count / rate for _ in range(count))
