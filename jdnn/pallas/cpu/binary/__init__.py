"""`forms.BINARY_CONV`: counts the bits in which patches and filters differ.

A processor with a vector popcount uses it, with lanes along the outputs. On others that costs a
dozen operations, so the counts are looked up instead (see `nibble_tables`), if there are outputs
and points enough to repay building the tables. One lookup serves 128 outputs or 128 points,
whichever wastes fewer lanes.
"""

from jax import Array

from jdnn.geometry.options import BinaryConvOptions
from jdnn.pallas.cpu.binary import nibble_tables
from jdnn.pallas.cpu.binary import pack as binary_pack
from jdnn.pallas.cpu.binary.popcount import by_popcount
from jdnn.pallas.cpu.binary.tables import by_filter_tables, by_point_tables
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import cdiv
from jdnn.typing import Kernels, Result

POPCOUNT, FILTER_TABLES, POINT_TABLES = (
    "binary_popcount",
    "binary_filter_tables",
    "binary_point_tables",
)

# Below these, popcounts are faster than tables.
_FEWEST_POINTS, _FEWEST_OUTPUTS = 8, 24
# Tables of points are used once, and need two transposes. That costs as much as so many outputs.
_POINT_TABLES_OVERHEAD = 32


_SCHEDULES = {
    POPCOUNT: by_popcount,
    FILTER_TABLES: by_filter_tables,
    POINT_TABLES: by_point_tables,
}
SCHEDULES = tuple(_SCHEDULES)


def schedule_for(cpu: Cpu, points: int, outputs: int, bits: int) -> str:
    """For a batch of so many points, and so many outputs in a group, of `bits` each."""
    if bits > nibble_tables.MOST_BITS or points >= 2**31 - nibble_tables.WIDEST:
        return POPCOUNT
    if cpu.target.counts_bits or points < _FEWEST_POINTS or outputs < _FEWEST_OUTPUTS:
        return cpu.choose(POPCOUNT, SCHEDULES)
    tables, widest = nibble_tables.Tables(outputs, bits, 1), nibble_tables.WIDEST
    register = 2 * cpu.target.vector_bytes
    by_filters = points * tables.blocks * cdiv(tables.width, register) * register
    by_points = cdiv(points, widest) * widest * (outputs + _POINT_TABLES_OVERHEAD)
    best = POINT_TABLES if by_points < by_filters else FILTER_TABLES
    return cpu.choose(best, SCHEDULES)


def _convolve(
    cpu: Cpu, options: BinaryConvOptions, result: Result, *, x: Array, filters: Array, rows: Array
) -> Array:
    points, (_, positions, _, outputs) = result.shape[0] * result.shape[1], filters.shape
    schedule = _SCHEDULES[schedule_for(cpu, points, outputs, positions * options.bits)]
    return schedule(cpu, result, x, filters, rows, options.bits, options.pad_value)


BINARIZE_KERNELS: Kernels = {"out": binary_pack.binarize}
CONV_KERNELS: Kernels = {"out": _convolve}
