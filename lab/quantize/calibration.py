"""Runs the calibration text through a model one op at a time, and rounds each matrix as it is reached.

The ops are the engine's own, so this knows no architectures. All the text is one step. A matrix is read
only when its turn comes, and it runs as it was rounded, so the next sees the inputs that it will really get.
"""

from collections.abc import Iterator, Sequence

import torch
from tqdm.auto import tqdm

from lab.cpu.resources import return_freed_memory
from lab.errors import InputError
from lab.kernels.abi import BLOCK
from lab.kernels.ops import Ops
from lab.kernels.program import Operand, Program
from lab.models.architectures import architecture_of
from lab.models.buffers import assign_buffers
from lab.models.checkpoint import Checkpoint
from lab.models.compressed import Codes
from lab.models.graph import Capacity, Graph, Matrix, Unread
from lab.quantize.rounding import damp, hessian_of, round_with_feedback


class _LazyGraph(Graph):
    def pack(self, matrix: Matrix) -> Operand:
        return Unread(matrix)


def make_one_step(g: Graph, passages: Sequence[Sequence[int]]) -> None:
    """Make all the passages one step, each with cache blocks of its own."""
    tokens = torch.tensor(passages)
    count, length = tokens.shape
    owners, positions = torch.arange(count).repeat_interleave(length), torch.arange(length).repeat(count)
    blocks = torch.arange(g.capacity.blocks).view(count, -1)
    g.by_token.resize(count * length)
    g.by_sample.resize(count * length)
    g.tokens.value[:], g.owners.value[:], g.positions.value[:] = tokens.flatten(), owners, positions
    g.slots.value[:] = blocks[owners, positions // BLOCK] * BLOCK + positions % BLOCK
    g.block_tables.value[:] = blocks
    g.sampled.value[:] = torch.arange(count * length)


def _round(checkpoint: Checkpoint, matrix: Matrix, inputs: torch.Tensor) -> dict[str, Codes]:
    """Layers that share an input share its Hessian, so they are rounded as one."""
    weight = torch.cat(
        [checkpoint.tensor(f"{name}.weight", (n, matrix.inputs), None) for name, n in matrix.outputs.items()]
    )
    hessian = hessian_of(inputs)
    if not (weight.isfinite().all() and hessian.diagonal().isfinite().all()):
        raise InputError(
            f"The weights or inputs of {next(iter(matrix.outputs))} are not finite. "
            "The checkpoint is damaged: download it again."
        )
    damp(hessian, len(inputs))
    whole, sizes = round_with_feedback(weight, hessian), list(matrix.outputs.values())
    parts = zip(matrix.outputs, whole.codes.split(sizes), whole.scales.split(sizes), strict=True)
    return {name: Codes(codes, scales.clone(), whole.group) for name, codes, scales in parts}


def _is_calibrated(operand: Operand | None) -> bool:
    return isinstance(operand, Unread) and not operand.matrix.sensitive


def calibrate(
    ops: Ops, checkpoint: Checkpoint, passages: Sequence[Sequence[int]]
) -> Iterator[tuple[str, Codes]]:
    """Each layer that int4 rounds to four bits, with its codes. The passages are of one length."""
    count, length = len(passages), len(passages[0])
    tokens = count * length
    capacity = Capacity(tokens, tokens, count, length, count * -(-length // BLOCK), chunked=False)
    g = _LazyGraph(ops, checkpoint, torch.float32, "int4", capacity)
    architecture_of(checkpoint).define(g, checkpoint.config)
    while not any(map(_is_calibrated, g.calls[-1].operands)):
        g.calls.pop()  # Nothing needs the logits, which would be the largest buffer by far.
    assign_buffers(g.calls, outputs=[])
    make_one_step(g, passages)

    total = sum(any(map(_is_calibrated, call.operands)) for call in g.calls)
    with tqdm(desc="Rounding", total=total, unit=" matrices", smoothing=0) as bar:
        while g.calls:
            call = g.calls.pop(0)  # Its weights and its cache are freed with it.
            for role, operand in call.arguments.items():
                if not isinstance(operand, Unread):
                    continue
                if operand.matrix.sensitive:
                    call.arguments[role] = g.pack_floats(operand.matrix, arena=None)
                else:
                    rounded = _round(checkpoint, operand.matrix, call["x"].value)
                    call.arguments[role] = g.pack_codes(operand.matrix, list(rounded.values()), arena=None)
                    yield from rounded.items()
                    bar.update()
                checkpoint.close()
                return_freed_memory()
            Program(ops.library, [call]).run()
