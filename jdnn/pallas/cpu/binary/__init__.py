"""`forms.BINARY_CONV`: counts the bits in which patches and filters differ.

A processor with a vector popcount uses it, with lanes along the outputs. On others that costs a
dozen operations, so the counts are looked up instead (see `nibble_tables`), if there are outputs
and points enough to repay building the tables. One lookup serves 128 outputs or 128 points,
whichever wastes fewer lanes.
"""

from jax import Array

from jdnn.geometry.options import BinaryConvOptions
from jdnn.pallas.cpu.binary.nibble_tables import MOST_BITS, WIDEST, NibbleTables
from jdnn.pallas.cpu.binary.pack import binarize
from jdnn.pallas.cpu.binary.patches import BinaryCase
from jdnn.pallas.cpu.binary.popcount import by_popcount
from jdnn.pallas.cpu.binary.tables import by_filter_tables, by_point_tables
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.schedule import Schedule, pick
from jdnn.pallas.cpu.tuning import binary as tuning
from jdnn.pallas.loops import round_up
from jdnn.typing import Kernels, Result


def _tables_fit(cpu: Cpu, case: BinaryCase) -> bool:
    return case.compared <= MOST_BITS and case.total < 2**31 - WIDEST


def _tables_pay(cpu: Cpu, case: BinaryCase) -> bool:
    is_large = case.total >= tuning.FEWEST_POINTS and case.outputs >= tuning.FEWEST_OUTPUTS
    return is_large and not cpu.target.counts_bits


def _point_tables_pay(cpu: Cpu, case: BinaryCase) -> bool:
    tables = NibbleTables(case.outputs, case.bits, case.positions)
    by_filters = case.total * tables.blocks * round_up(tables.width, 2 * cpu.target.vector_bytes)
    by_points = round_up(case.total, WIDEST) * (case.outputs + tuning.POINT_TABLES_OVERHEAD)
    return _tables_pay(cpu, case) and by_points < by_filters


SCHEDULES: tuple[Schedule[BinaryCase], ...] = (
    Schedule("binary_point_tables", by_point_tables, _tables_fit, _point_tables_pay),
    Schedule("binary_filter_tables", by_filter_tables, _tables_fit, _tables_pay),
    Schedule("binary_popcount", by_popcount),
)


def _convolve(
    cpu: Cpu, options: BinaryConvOptions, result: Result, *, x: Array, filters: Array, rows: Array
) -> Array:
    (images, points, _), (groups, positions, _, outputs) = result.shape, filters.shape
    case = BinaryCase(images, points, groups, outputs, positions, options.bits, options.pad_value)
    return pick(cpu, SCHEDULES, case).run(cpu, case, x, filters, rows)


BINARIZE_KERNELS: Kernels = {"out": binarize}
CONV_KERNELS: Kernels = {"out": _convolve}
