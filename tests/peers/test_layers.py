"""On every layer that the benchmarks time, each peer computes what jdnn does."""

import pytest

from benchmarks.contenders import JaxRunner, check_agreement, checked_entries, peer_runners
from benchmarks.layers import LAYERS


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_peers_agree(layer, optimised):
    work = layer.make()
    ours = JaxRunner(work, work.call, step=False)
    expected, peers = checked_entries(ours, ours()), list(peer_runners(work, step=False))
    assert peers
    for name, runner in peers:
        check_agreement(name, checked_entries(runner, runner()), expected, work.tolerance)
