"""Works out, from a checkpoint's config alone, how much context fits in this machine's memory."""

import math
import os
from dataclasses import dataclass

from lab.cpu.resources import free_addresses, free_memory
from lab.engine.options import STEP_TOKENS
from lab.errors import InputError, LabError
from lab.kernels.abi import BITS, BLOCK, STRIP
from lab.models.architectures import (
    architecture_of,
    count_sensitive_weights,
    count_weights,
    weights_in_token_tables,
)
from lab.models.checkpoint import Checkpoint
from lab.models.part import Part
from lab.models.shape import Shape

GIB = 1 << 30
DEFAULT_CACHE_GIB = 4
WORKING_MEMORY = GIB // 4  # Kept clear for Python, the tokenizer and sampling.
SPARE_ADDRESSES = GIB // 2  # Reserved and mostly untouched: threads' stacks and heaps, the arena's end.
# With under 4 tasks a thread, attention keeps a result for each span of 256 tokens: up to 12 queries of
# 1,088 bytes (share_out_spans in paged_attention.cpp). This is what that comes to for a token and a thread.
ATTENTION_BYTES = 4 * 12 * 1088 // 256


class TooLargeError(LabError):
    """Not even the weights and one block of cache fit."""


@dataclass(frozen=True)
class Fit:
    """The context and the number of cache blocks that there is memory for."""

    context: int
    blocks: int
    notes: tuple[str, ...]  # Each setting that had to be lowered, and why.


@dataclass(frozen=True)
class Companion:
    """A second model that must fit beside the first, with a cache for as many tokens."""

    name: str
    fixed_bytes: int
    cache_bytes_per_token: int


@dataclass(frozen=True)
class Allowance:
    """One rank's part of a split model, and the threads and bytes that it may use on its machine."""

    part: Part
    threads: int
    memory: int


def weight_bytes(checkpoint: Checkpoint, weight_format: str, part: Part | None = None) -> int:
    part = part or Part(Shape.of(checkpoint.config))
    weights = count_weights(checkpoint, part)
    if checkpoint.quantization:
        weight_format = checkpoint.quantization
    elif checkpoint.scheme:  # It is usual to round all but the token tables. Only the weights could tell.
        tables = weights_in_token_tables(checkpoint, part)
        rounded = (weights - tables) * BITS[checkpoint.scheme.format]
        return int((rounded + tables * max(BITS[weight_format], BITS["int8"])) / 8)
    in_int8 = count_sensitive_weights(checkpoint, part) if weight_format == "int4" else 0
    bits = (weights - in_int8) * BITS[weight_format] + in_int8 * BITS["int8"]
    return int(bits / 8)


def scratch_bytes(checkpoint: Checkpoint, tokens: int, logit_rows: int) -> int:
    """What a step works in: the float32 buffers between ops, and a matmul's packed copy of its input."""
    shape = Shape.of(checkpoint.config)
    inner: int = architecture_of(checkpoint).inner_size(checkpoint.config)
    row = 2 * shape.hidden + inner  # The residual stream, its norm, and the inside of the MLP.
    if (attended := shape.heads * shape.head_size) != shape.hidden:
        row += attended  # Otherwise attention's output takes turns with the norm.
    for_a_token = row + shape.qkv_size + max(inner, shape.hidden)
    # The last layer goes on with only the rows that need logits, in buffers of their own.
    for_a_logit_row = row + shape.vocabulary
    return 4 * (tokens * for_a_token + logit_rows * for_a_logit_row)


def thread_bytes(checkpoint: Checkpoint) -> int:
    """The most that each thread works in: a strip of weights as float32, or the sampler's weights and ids."""
    shape = Shape.of(checkpoint.config)
    inner: int = architecture_of(checkpoint).inner_size(checkpoint.config)
    deepest = max(inner, shape.hidden, shape.heads * shape.head_size)
    return 4 * max(STRIP * deepest, 2 * shape.vocabulary)


def _asked_cache_bytes() -> int | None:
    if not (text := os.environ.get("VLLM_CPU_KVCACHE_SPACE")):
        return None
    try:
        gib = float(text)
    except ValueError:
        gib = math.nan
    if not 0 <= gib < 1e9:
        raise InputError(f"VLLM_CPU_KVCACHE_SPACE is {text!r}. Set it to a number of GiB, such as 4.")
    return int(gib * GIB) or None


def fit(
    checkpoint: Checkpoint,
    dtype: str,
    quantization: str | None = None,
    max_model_len: int | None = None,
    chunked: bool = True,
    step_tokens: int | None = None,
    sequences: int = 1,
    threads: int = 1,
    companion: Companion | None = None,
    allowance: Allowance | None = None,
) -> Fit:
    """For the whole model in this process, or with an `allowance`, for one rank wherever it is."""
    shape, notes = Shape.of(checkpoint.config), []
    allowance = allowance or Allowance(Part(shape), threads, free_memory())
    part, threads, free = allowance.part, allowance.threads, allowance.memory
    weights = weight_bytes(checkpoint, quantization or dtype, part)
    wanted = max_model_len or shape.context
    if wanted > shape.context:
        raise InputError(
            f"max_model_len is {wanted:,}, but this model's limit is {shape.context:,}. Lower it."
        )

    cached = part.cache_bytes_per_token(int(BITS[dtype]) // 8)
    tokens = min(step_tokens or STEP_TOKENS, sequences * wanted)
    scratch = scratch_bytes(checkpoint, tokens, min(tokens, max(sequences, STEP_TOKENS)))
    scratch += threads * thread_bytes(checkpoint)
    in_step = threads * ATTENTION_BYTES  # What a step needs for each token of the context.
    # Unchunked, a step must hold a whole context, unless its size was given.
    if not chunked and not step_tokens:
        in_step += scratch_bytes(checkpoint, tokens=1, logit_rows=0)
    room = free - weights - scratch - WORKING_MEMORY
    name, remedy = checkpoint.name, "Use a smaller model, quantize it"
    if companion:
        room -= companion.fixed_bytes
        cached += companion.cache_bytes_per_token
        name, remedy = f"{name}, with {companion.name},", "Guess with n-grams, quantize the models"
    if room < (least := BLOCK * (cached + in_step)):
        if tokens > STEP_TOKENS and room + scratch > least:
            remedy = "Lower max_num_batched_tokens"
        raise TooLargeError(
            f"{name} needs {(free - room + least) / GIB:.1f} GiB in {quantization or dtype}, "
            f"and {free / GIB:.1f} GiB is free. {remedy}, or free some memory."
        )
    default, more_room = DEFAULT_CACHE_GIB * GIB, "free some memory"
    if (addresses := free_addresses()) is not None:
        # The weights count twice, since the checkpoint's file is mapped while they are packed.
        addresses -= weight_bytes(checkpoint, dtype) + weights
        addresses -= max(SPARE_ADDRESSES, scratch + WORKING_MEMORY)
        if companion:
            addresses -= 2 * companion.fixed_bytes
        if addresses < least:
            raise TooLargeError(
                f"{name} needs {(least - addresses) / GIB:.1f} GiB more than `ulimit -v` allows. "
                "Raise that limit, or use a smaller model."
            )
        default = min(default, addresses // 4)  # Even unused blocks count, so leave some for another model.
        if addresses < room:
            room, more_room = addresses, "raise `ulimit -v`"
    asked = _asked_cache_bytes()
    if asked and asked > room:
        notes.append(
            f"Lowered the KV cache from {asked / GIB:g} to {room / GIB:.1f} GiB, to fit free memory."
        )
    limit = max(asked or default, BLOCK * cached)

    context = min(wanted, min(limit // cached, room // (cached + in_step)) // BLOCK * BLOCK)
    if context < wanted:
        remedy = "raise VLLM_CPU_KVCACHE_SPACE" if limit < room else more_room
        if max_model_len:
            raise InputError(
                f"max_model_len is {wanted:,}, but the KV cache holds {context:,} tokens. Lower it, or {remedy}."
            )
        notes.append(f"Lowered the context from {wanted:,} to {context:,} tokens; for more, {remedy}.")
    return Fit(context, min(limit, room - context * in_step) // (BLOCK * cached), tuple(notes))
