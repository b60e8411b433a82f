"""Samples all of a step's tokens in one call to C++, where each is a task for the pool's threads."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lab.engine import sampler
from lab.engine.sampler import Logits
from lab.engine.sequence import Sequence
from lab.kernels.loader import Library
from lab.kernels.program import Call, Operand, Program

NO_TOKEN = -1  # What the op gives for a row whose logits are not finite.


class Draw(NamedTuple):
    """A sequence that needs a token, and which of the step's rows of logits it comes from."""

    sequence: Sequence
    row: int


class _Window(Operand):
    """An operand that can be turned to any numpy array of its dtype, so that one call serves every step."""

    def show(self, array: NDArray[np.float32] | NDArray[np.int32]) -> None:
        self._matrix = matrix = np.ascontiguousarray(array, self.dtype).reshape(len(array), -1)
        self.c.data = matrix.ctypes.data
        self.c.rows, self.c.columns = matrix.shape
        self.c.stride = self.c.columns


class PoolSampler:
    """Runs the `sample` op. A seeded token depends on its own row alone, never on the others."""

    def __init__(self, library: Library, end_tokens: frozenset[int]) -> None:
        self._end_tokens = end_tokens
        self._out, self._rows = (_Window(torch.empty(0, dtype=torch.int32)) for _ in range(2))
        self._logits, self._settings = (_Window(torch.empty(0, dtype=torch.float32)) for _ in range(2))
        call = Call("sample", out=self._out, logits=self._logits, rows=self._rows, settings=self._settings)
        self._program = Program(library, [call])

    def sample(self, draws: list[Draw], logits: Logits) -> list[int]:
        """A token for each draw. The logits are left as they are, for the log-probabilities."""
        # Most draws read the model's own row. Those with a penalty or a mask read a changed copy.
        plain, changed, copies = [], [], []
        for draw in draws:
            row = logits[draw.row]
            adjusted = self._adjusted(draw.sequence, row)
            # A mask could hide a NaN, so such a row goes to the op as it is, to be refused.
            if adjusted is row or not sampler.is_finite(row):
                plain.append(draw)
            else:
                changed.append(Draw(draw.sequence, len(copies)))
                copies.append(adjusted)

        tokens = {}
        for group, rows in [(plain, logits), (changed, np.array(copies))]:
            if group:
                tokens.update(zip((draw.sequence for draw in group), self._run(group, rows), strict=True))
        return [tokens[draw.sequence] for draw in draws]

    def _adjusted(self, sequence: Sequence, logits: Logits) -> Logits:
        params = sequence.params
        logits = sampler.adjust(logits, params, sequence.tokens, sequence.prompt_length)
        if not sequence.is_long_enough:
            logits = sampler.forbid(logits, self._end_tokens.union(params.stop_token_ids or ()))
        if sequence.matcher:
            logits = sequence.matcher.mask(logits)
        return logits

    def _run(self, draws: list[Draw], logits: Logits) -> list[int]:
        settings = []
        for sequence, _ in draws:
            params = sequence.params
            top_k = min(params.top_k, logits.shape[1])
            settings.append((params.temperature, top_k, params.top_p, params.min_p, sequence.random.random()))
        out = np.empty(len(draws), np.int32)
        self._out.show(out)
        self._logits.show(logits)
        self._rows.show(np.array([draw.row for draw in draws], np.int32))
        self._settings.show(np.array(settings, np.float32))
        self._program.run()
        tokens: list[int] = out.tolist()
        return tokens
