"""Some rows and columns of a checkpoint's matrix, read without the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lab.kernels.abi import GROUP
from lab.models.compressed import Codes
from lab.models.graph import Matrix

ZEROS = -1  # In place of a row's number: a row of zeros.


@dataclass(frozen=True)
class Slice(Matrix):
    """`outputs` and `inputs` are the whole matrix's, as the checkpoint has it."""

    rows: Sequence[int]  # Counted through all its layers, one after another.
    columns: range

    @classmethod
    def of(cls, matrix: Matrix, rows: Sequence[int] | None = None, columns: range | None = None) -> "Slice":
        """Without `rows` or `columns`, all of them."""
        rows = range(sum(matrix.outputs.values())) if rows is None else rows
        return cls(**vars(matrix), rows=rows, columns=columns or range(matrix.inputs))

    def rows_of(self, name: str) -> torch.Tensor:
        """The numbers of this layer's rows, within that layer."""
        names, rows = list(self.outputs), torch.tensor(self.rows)
        first = sum(self.outputs[earlier] for earlier in names[: names.index(name)])
        is_its_own = (first <= rows) & (rows < first + self.outputs[name])
        return rows[is_its_own | (rows == ZEROS)] - first

    def take(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """From a layer's [outputs, inputs] matrix."""
        rows = self.rows_of(name)
        taken = whole[:, self.columns.start : self.columns.stop][rows]
        taken[rows == ZEROS] = 0
        return taken

    def take_codes(self, name: str, whole: Codes) -> Codes:
        codes, scales = self.take(name, whole.codes), whole.scales[self.rows_of(name)]
        group_of_each = torch.tensor(self.columns) // whole.group
        if self.columns.start % GROUP == 0 or group_of_each[0] == group_of_each[-1]:
            return Codes(codes, scales[:, group_of_each[::GROUP]], GROUP)
        return _OutOfStep(codes, scales[:, group_of_each], group=1)


class _OutOfStep(Codes):
    """The slice begins inside a group, so one of the kernels' groups would need two scales."""

    @property
    def fits_int4(self) -> bool:
        return False
