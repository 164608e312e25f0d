"""Every operator runs on each device's own shard."""

import pytest
from jax.sharding import PartitionSpec as P

from tests.examples import BATCHED, BOXES, EXAMPLES, MAP
from tests.shards import MODES, check_sharded
from tests.support import cpu_only

pytestmark = cpu_only
# Every example is sharded automatically, and takes the other two modes in turn, or exhaustively.
CASES = [
    pytest.param(
        example,
        mode,
        id=f"{name}-{mode}",
        marks=[pytest.mark.exhaustive] * (mode == MODES[1 + turn % 2]),
    )
    for turn, (name, example) in enumerate(pair for pair in EXAMPLES.items() if not pair[1].variant)
    for mode in MODES
]


@pytest.mark.parametrize(("example", "mode"), CASES)
@pytest.mark.slow
def test_sharded_batch_or_boxes(example, mode):
    cut = (BOXES,) if BOXES in example.kinds else (MAP, BATCHED)
    specs = [P("data") if kind in cut else P() for kind in example.kinds]
    check_sharded(example.call, example.arrays, specs, example.wrt, mode)
