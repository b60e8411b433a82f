"""How much memory a rank needs, and so how many machines a model does. It needs only the config."""

from lab.engine.dtypes import canonical
from lab.engine.memory import WORKING_MEMORY, scratch_bytes, weight_bytes
from lab.engine.options import STEP_TOKENS, Options
from lab.kernels.abi import BITS, FLOAT_DTYPES
from lab.models.checkpoint import Checkpoint
from lab.models.part import Part, parts_of
from lab.models.shape import Shape

USEFUL_CONTEXT = 4096  # A machine on which less would fit is not counted as holding its part.


def rank_bytes(checkpoint: Checkpoint, options: Options, parts: list[Part]) -> int:
    """The least that the largest of these parts needs: weights, a step's buffers and one context's cache."""
    dtype = canonical(options.dtype)
    if dtype == "auto":
        dtype = checkpoint.dtype if checkpoint.dtype in FLOAT_DTYPES else "float32"
    context = min(options.max_model_len or USEFUL_CONTEXT, parts[0].shape.context)
    tokens = options.max_num_batched_tokens or STEP_TOKENS
    held = max(
        weight_bytes(checkpoint, options.quantization or dtype, part)
        + context * part.cache_bytes_per_token(int(BITS[dtype]) // 8)
        for part in (parts[0], parts[-1])  # The first has the most layers, and the last the output layer.
    )
    return held + scratch_bytes(checkpoint, tokens, min(tokens, STEP_TOKENS)) + WORKING_MEMORY


def machines_needed(checkpoint: Checkpoint, options: Options, memory: int) -> int:
    """The fewest that hold the model as a pipeline, if each has this much free. 0 if one layer is too much."""
    shape = Shape.of(checkpoint.config)
    enough = (
        stages
        for stages in range(1, shape.layers + 1)
        if rank_bytes(checkpoint, options, parts_of(shape, 1, stages)) <= memory
    )
    return next(enough, 0)
