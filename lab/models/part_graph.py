"""Records one rank's part of a model, from the same definition as the whole.

In every layer the matrices come in pairs: queries, keys and values, then attention's output; up, then down.
The first of a pair is cut by its outputs, so each rank computes whole heads, or whole units of the MLP, and
needs nobody to do so. The second is cut by its inputs, to match. That leaves each rank with a result of the
full width that is only one term of the answer, and the ranks add theirs up:

                  first            second
    rank 0:  x -> [left  |] -> h0 -> [top   ] -> y0 \\
                                                     y = y0 + y1
    rank 1:  x -> [| right] -> h1 -> [bottom] -> y1 /
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lab.kernels.mailbox import Mailbox
from lab.kernels.ops import Ops
from lab.kernels.program import Call, Operand
from lab.models.buffers import Result
from lab.models.checkpoint import Checkpoint
from lab.models.compressed import Codes
from lab.models.graph import Capacity, Graph, Linear, Matrix, Unread
from lab.models.part import Part
from lab.models.slices import ZEROS, Slice

BETWEEN_MACHINES = "sum between machines"  # Not a kernel: Python does this call.


def _results_in(calls: Sequence[Call]) -> set[Result]:
    return {operand.base for call in calls for operand in call.operands if isinstance(operand, Result)}


class PartGraph(Graph):
    """`mailbox` joins the stage's ranks on this machine. It is None if the stage has only one rank."""

    def __init__(
        self,
        ops: Ops,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        quantization: str | None,
        capacity: Capacity,
        part: Part,
        mailbox: Mailbox | None,
        spans_machines: bool,
    ) -> None:
        super().__init__(ops, checkpoint, dtype, quantization, capacity)
        self.part, self._mailbox, self._spans_machines = part, mailbox, spans_machines
        self._is_ours = part.is_first_stage  # Whether this stage runs the calls that are being recorded.
        self._block: str | None = None  # "attention" or "mlp", inside a layer.
        self._half_done: tuple[range, int] | None = None  # Inside a pair: this rank's columns, of how many.
        self._tables: dict[Operand, Linear] = {}
        self._layer_calls = slice(0)

    # Pipeline parallel: which calls.

    def layers(self) -> Iterator[int]:
        first, self._is_ours = len(self.calls), True
        for index in self.part.layers:
            self._block = "attention"
            yield index
        self._layer_calls = slice(first, len(self.calls))
        self._block, self._is_ours = None, self.part.is_last_stage

    def keep_to_stage(self, logits: Result) -> tuple[Result | None, Result]:
        """Drop the calls that are other stages'. Return what this one is handed, and what it hands on."""
        inside = self._layer_calls
        before, layers, after = self.calls[: inside.start], self.calls[inside], self.calls[inside.stop :]
        received, sent = None, logits
        # One result crosses each boundary: the residual stream.
        if not self.part.is_first_stage:
            (received,) = _results_in(before) & _results_in(layers)
            before = []
        if not self.part.is_last_stage:
            (sent,) = _results_in(layers) & _results_in(after)
            after = []
        self.calls = before + layers + after
        return received, sent

    def position_embedding(self, name: str, skip: int = 0) -> Result:
        if self._is_ours:
            return super().position_embedding(name, skip)
        return Result(self.by_token, self.shape.hidden)

    # Tensor parallel: which rows and columns.

    # region: cut-a-pair
    def matmul(self, x: Result, layer: Linear, add_to: Result | None = None) -> Result:
        if self._block is None:  # Outside the layers, only the token table is large enough to cut.
            return super().matmul(x, self._outer(layer), add_to)

        if self._half_done is None:  # The first of a pair: some of its outputs, from all of its inputs.
            rows = self._qkv_rows() if self._block == "attention" else self._mlp_rows(layer.weight.shape[0])
            return super().matmul(x, self._read(layer, rows=rows))

        # The second: all of its outputs, from the inputs that this rank has just computed.
        second = self._read(layer, inputs=self._half_done)
        self._block, self._half_done = "mlp", None
        if self.part.ranks == 1:
            return super().matmul(x, second, add_to)
        return self._sum_over_ranks(super().matmul(x, second), add_to)
        # endregion: cut-a-pair

    def gated_matmul(self, x: Result, layer: Linear, size: int) -> Result:
        gate = self._mlp_rows(size)
        up = range(size + gate.start, size + gate.stop)
        return super().gated_matmul(x, self._read(layer, rows=[*gate, *up]), len(gate))

    def embedding(self, table: Linear) -> Result:
        """One rank has a token's row. The others look up their row of zeros, so the sum is exact."""
        found = super().embedding(self._outer(table))
        return self._sum_over_ranks(found) if self.part.ranks > 1 else found

    def _sum_over_ranks(self, term: Result, add_to: Result | None = None) -> Result:
        assert self._mailbox
        if self._spans_machines:
            # Each machine adds up its own. Its first rank trades that for the total, and the others for zeros.
            self.calls += [self._mailbox.sum(term, term, None), Call(BETWEEN_MACHINES, x=term)]
        self.calls.append(self._mailbox.sum(add_to or term, term, add_to))
        return add_to or term

    def _qkv_rows(self) -> list[int]:
        shape, part, size = self.shape, self.part, self.shape.head_size
        self._half_done = range(part.heads.start * size, part.heads.stop * size), shape.heads * size
        keys = [shape.heads + head for head in part.kv_heads]
        values = [shape.kv_heads + head for head in keys]
        return [head * size + offset for head in (*part.heads, *keys, *values) for offset in range(size)]

    def _mlp_rows(self, size: int) -> range:
        self._half_done = self.part.inside_of_mlp(size), size
        return self._half_done[0]

    def _heads(self, x: Result, first: int, count: int) -> Result:
        """This rank's among those heads of the whole model: the queries, the keys or the values."""
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        ours, our_kv = len(self.part.heads), len(self.part.kv_heads)
        here = {0: 0, heads: ours, heads + kv_heads: ours + our_kv, heads + 2 * kv_heads: ours + 2 * our_kv}
        return super()._heads(x, here[first], here[first + count] - here[first])

    # Reading only that much of the checkpoint.

    def read(self, matrix: Matrix, bias: bool) -> Linear:
        return Linear(Unread(matrix, bias), None)

    def _outer(self, layer: Linear) -> Linear:
        """A matrix from before or after the layers. A tied table is asked for twice, and read once."""
        assert isinstance(layer.weight, Unread)
        if not self._is_ours:
            return layer
        if layer.weight not in self._tables:
            is_cut = layer.weight.matrix.sensitive and self.part.ranks > 1  # Out here, only a token table is.
            rows = [*self.part.vocabulary, ZEROS] if is_cut else None
            self._tables[layer.weight] = self._read(layer, rows=rows)
        return self._tables[layer.weight]

    def _read(
        self, layer: Linear, rows: Sequence[int] | None = None, inputs: tuple[range, int] | None = None
    ) -> Linear:
        assert isinstance(layer.weight, Unread)
        matrix, has_bias = layer.weight.matrix, layer.weight.has_bias
        if inputs is None:
            return super().read(Slice.of(matrix, rows), has_bias)
        columns, width = inputs
        # The bias is one more term of the sum, so only one rank adds it.
        cut = Slice.of(replace(matrix, inputs=width), columns=columns)
        return super().read(cut, has_bias and self.part.rank == 0)

    def _floats(self, matrix: Matrix, name: str, dtype: torch.dtype | None) -> torch.Tensor:
        assert isinstance(matrix, Slice)
        taken = matrix.take(name, super()._floats(matrix, name, None))
        return self.checkpoint.converted(f"{name}.weight", taken, dtype)

    def _codes(self, matrix: Matrix, name: str) -> Codes | None:
        assert isinstance(matrix, Slice)
        whole = super()._codes(matrix, name)
        return whole and matrix.take_codes(name, whole)

    def _bias(self, matrix: Matrix, name: str) -> torch.Tensor:
        assert isinstance(matrix, Slice)
        return super()._bias(matrix, name)[matrix.rows_of(name)]
