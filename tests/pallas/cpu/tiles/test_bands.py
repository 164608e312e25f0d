import itertools

from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.bands import Bands
from tests.support import HOST


def test_every_row_has_one_band_and_no_band_is_empty():
    for size, threads, multiple in itertools.product((1, 7, 50), (1, 2, 64), (1, 4)):
        limits = {"shortest": 3, "tallest": 16, "multiple": multiple}
        bands = Bands.for_threads(Cpu(HOST, threads), size, among=1, per_thread=2, **limits)
        owned = [bands.rows(band) for band in range(bands.count)]
        owners = [band for band, (count, _) in enumerate(owned) for _ in range(count)]
        assert owners == [bands.band_of(row) for row in range(size)]
        assert owners[-1] == bands.count - 1
        assert bands.height <= 16
        assert bands.height % multiple == 0


def test_bands_are_as_many_as_the_threads_need():
    cpu = Cpu(HOST, 8)
    assert Bands.for_threads(cpu, 96, among=2, per_thread=4) == Bands.at_most(16, 96)
    assert Bands.for_threads(cpu, 96, among=2, per_thread=4, shortest=24).count == 4
