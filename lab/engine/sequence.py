"""One answer in the making."""

import numpy as np

from lab.engine.detokenizer import Detokenizer
from lab.engine.grammar import Matcher
from lab.engine.outputs import Logprobs
from lab.engine.params import SamplingParams


class Sequence:
    """A prompt and its answer so far, with the cache blocks that hold their keys and values."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, detokenizer: Detokenizer, index: int = 0
    ) -> None:
        self.tokens = list(prompt)  # The prompt, then what has been generated.
        self.prompt_length = len(prompt)
        self.params, self.detokenizer = params, detokenizer
        self.index = index  # Which of its request's `n` answers this is.
        self.request = object()  # The same object for all the answers of one request.
        self.followers: list[Sequence] = []  # Other answers to this prompt, which wait for it to be computed.
        # Its own generator, so that a seeded answer does not depend on who shares its batch.
        self.random = np.random.default_rng(None if params.seed is None else [params.seed % 2**64, index])
        self.matcher: Matcher | None = None  # If the answer is held to a grammar.

        self.computed = 0  # Tokens whose keys and values are in the cache.
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # For the prefix cache: one for each full block.

        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs | None] = [None]  # Nothing predicts the first token.
        self.finish_reason: str | None = None  # "stop", "length", "abort" or "error"
        self.stop_reason: str | int | None = None  # The stop string or stop token id that ended it.
        self.error: str | None = None
        self.error_code: str | None = None

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def is_long_enough(self) -> bool:
        """Whether `min_tokens` lets the next token end the answer."""
        return len(self.tokens) - self.prompt_length >= self.params.min_tokens

    @property
    def first_needing_logits(self) -> int:
        """The last token, unless some of the prompt's log-probabilities are still to come."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1
