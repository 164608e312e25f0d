"""Every operator runs on each device's own shard."""

from jax.sharding import PartitionSpec as P

from tests.examples import BATCHED, BOXES, MAP, over_examples
from tests.shards import check_sharded, modes
from tests.support import cpu_only

pytestmark = cpu_only


@modes
@over_examples(lambda name, example: not example.variant)
def test_sharded_batch_or_boxes(example, mode):
    cut = (BOXES,) if BOXES in example.kinds else (MAP, BATCHED)
    specs = [P("data") if kind in cut else P() for kind in example.kinds]
    check_sharded(example.call, example.arrays, specs, example.wrt, mode)
