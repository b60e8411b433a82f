"""From one row of logits to a token, in numpy.

`sample` is the reference: the engine does the same on all its threads, through `PoolSampler`.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from lab.engine.outputs import Logprob, Logprobs
from lab.engine.params import SamplingParams

Logits = NDArray[np.float32]
COLDEST = 1e-5  # A lower temperature means the likeliest token.


def adjust(logits: Logits, params: SamplingParams, tokens: Sequence[int], prompt_length: int) -> Logits:
    """Apply the biases and penalties, to a copy if there are any."""
    if not params.adjusts_logits:
        return logits
    logits = logits.copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if (penalty := params.repetition_penalty) != 1:  # This one also counts the prompt.
        seen = np.unique(tokens)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if (params.presence_penalty or params.frequency_penalty) and len(tokens) > prompt_length:
        seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
        logits[seen] -= params.presence_penalty + params.frequency_penalty * counts
    return logits


def forbid(logits: Logits, tokens: Iterable[int]) -> Logits:
    """A copy in which these tokens have no chance, unless no other has one, as a grammar may decide."""
    without = logits.copy()
    without[list(tokens)] = -np.inf
    return without if without.max() > -np.inf else logits


def is_finite(logits: Logits) -> bool:
    """Whether each row has a finite largest logit. A NaN counts as the largest."""
    return bool(np.isfinite(logits.max(axis=-1)).all())


def sample(logits: Logits, params: SamplingParams, random: np.random.Generator) -> int:
    """Draw a token. It sorts only tokens that have a chance."""
    if params.temperature < COLDEST:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / np.float32(params.temperature))  # The best token weighs 1.
    floor = params.min_p
    if 0 < params.top_k < len(weights):
        floor = max(floor, np.partition(weights, -params.top_k)[-params.top_k])
    ids = np.flatnonzero(weights >= floor if floor else weights)
    if params.top_p < 1:
        total = weights[ids].sum(dtype=np.float64)
        # Tokens this light cannot add up to the share that top_p leaves out, so they need no sorting.
        ids = ids[weights[ids] >= min(1, (1 - params.top_p) * total / len(ids))]
        ids = ids[np.argsort(-weights[ids], kind="stable")]
        ids = ids[: np.searchsorted(weights[ids].cumsum(dtype=np.float64), params.top_p * total) + 1]
    running = weights[ids].cumsum(dtype=np.float64)
    return int(ids[np.searchsorted(running, random.random() * running[-1])])


def logprobs(logits: Logits, token: int, top: int, decode: Callable[[int], str]) -> Logprobs:
    """The model's own log-probabilities, before any temperature, bias or penalty."""
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top = min(top, len(logits))
    best = np.argpartition(shifted, -top)[-top:].tolist() if top else []
    return {
        id_: Logprob(
            float(shifted[id_]) - log_total, int(np.count_nonzero(shifted > shifted[id_])) + 1, decode(id_)
        )
        for id_ in [token, *sorted(best, key=lambda other: (-shifted[other], other))]
    }
