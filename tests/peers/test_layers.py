"""On every layer that the benchmarks time, each peer computes what jdnn does."""

import re

import pytest

from benchmarks.contenders import JaxRunner, check_agreement, checked_entries, peer_runners
from benchmarks.layers import LAYERS

# The benchmarks check every layer as they time it, so CI takes the first of each operator.
FIRST = {re.match(r"\w+", layer.name)[0]: layer for layer in LAYERS[::-1]}.values()
CASES = [
    pytest.param(each, marks=[pytest.mark.exhaustive] * (each not in FIRST)) for each in LAYERS
]


@pytest.mark.parametrize("layer", CASES, ids=lambda layer: layer.name)
def test_peers_agree(layer, optimised):
    work = layer.make()
    ours = JaxRunner(work, work.call, step=False)
    expected = checked_entries(ours, ours())
    peers = list(peer_runners(work, step=False))
    assert peers
    for name, runner in peers:
        check_agreement(name, checked_entries(runner, runner()), expected, work.tolerance)
