"""A launch's buffers, and what each thread has done to each of their bytes."""

import numpy as np

# Buffers lie so far apart that no stray offset reaches another.
_SPACING = 1 << 48
# XLA promises this alignment, so no buffer has more.
_ALIGNMENT = 16
# Who has used a byte, if not one thread.
_NOBODY, _SEVERAL = -1, -2
# Nothing orders the threads of a launch, so these uses of one byte by two of them are a race.
_CONFLICTS = {"load": ("store", "add"), "store": ("load", "store", "add"), "add": ("load", "store")}


class Fault(Exception):
    """A kernel did what would stop a card, or make its results depend on luck."""


def forbid(is_wrong, threads, what):
    """`is_wrong` has an entry, or a row of them, for each thread."""
    if is_wrong.any():
        raise Fault(f"thread {threads[np.argwhere(is_wrong)[0, 0]]} {what}")


class Memory:
    """From the operands' bytes, the results' sizes, and the operand whose buffer a result shares.

    `pointers` are what XLA passes: one for each operand, and then one for each result.
    """

    def __init__(self, operands, result_sizes, aliases):
        buffers, self._results = list(operands), []
        for k, size in enumerate(result_sizes):
            self._results.append(aliases.get(k, len(buffers)))
            buffers += [] if k in aliases else [np.full(size, 0xFF, np.uint8)]
        numbers = np.arange(len(buffers))
        self.pointers = [
            (k + 1) * _SPACING + _ALIGNMENT for k in (*range(len(operands)), *self._results)
        ]
        self._sizes = np.array([buffer.size for buffer in buffers])
        self._starts = self._sizes.cumsum() - self._sizes
        self._bytes = np.concatenate(buffers)
        self._is_result = np.isin(numbers, self._results).repeat(self._sizes)
        self._is_set = (numbers < len(operands)).repeat(self._sizes)
        self._users = {use: np.full(self._bytes.size, _NOBODY, np.int32) for use in _CONFLICTS}

    def load(self, threads, addresses, dtype, count, *, coherent):
        """A row of `count` numbers for each thread. The read-only cache is not `coherent`."""
        places = self._locate(threads, addresses, count * dtype.itemsize)
        if (in_result := self._is_result[places[:, 0]]).any():
            forbid(
                in_result & (not coherent), threads, "reads a result through the read-only cache"
            )
            self._use("load", threads[in_result], places[in_result])
        return self._bytes[places].view(dtype)

    def store(self, threads, addresses, rows):
        places = self._locate(threads, addresses, rows[0].nbytes)
        self._use("store", threads, places)
        self._bytes[places], self._is_set[places] = rows.view(np.uint8), True

    def add(self, threads, addresses, rows):
        """Atomically. In float32, a card takes denormal terms and totals as 0."""
        places = self._locate(threads, addresses, rows[0].nbytes)
        self._use("add", threads, places)
        firsts, which = np.unique(places[:, :: rows.itemsize], return_inverse=True)
        places = firsts[:, None] + np.arange(rows.itemsize)
        totals = _flushed(self._bytes[places].view(rows.dtype).ravel())
        np.add.at(totals, which.ravel(), _flushed(rows.ravel()))
        self._bytes[places] = _flushed(totals)[:, None].view(np.uint8)

    def results(self):
        """What no thread wrote is NaN or -1. That is no fault, as a table may have spare room."""
        return [self._bytes[self._starts[k] :][: self._sizes[k]] for k in self._results]

    def _locate(self, threads, addresses, size):
        """For each thread, the places in `_bytes` of so many bytes."""
        buffers, offsets = np.divmod(addresses - _SPACING - _ALIGNMENT, _SPACING)
        known = buffers.clip(0, len(self._sizes) - 1)
        is_outside = (buffers != known) | (offsets + size > self._sizes[known])
        forbid(is_outside, threads, "reaches outside its buffers")
        forbid(
            addresses % size != 0, threads, f"has an address that is not aligned to {size} bytes"
        )
        return (self._starts[buffers] + offsets)[:, None] + np.arange(size)

    def _use(self, use, threads, places):
        forbid(~self._is_result[places], threads, "writes to an input")
        users, own = self._users[use], threads[:, None]
        before = users[places]
        users[places] = own  # Of several threads that use a byte at once, one is left here.
        users[places[(users[places] != own) | (before != own) & (before != _NOBODY)]] = _SEVERAL
        for other in _CONFLICTS[use]:
            rivals = self._users[other][places]
            forbid((rivals != own) & (rivals != _NOBODY), threads, f"races with another's {other}")
        if use != "store":
            forbid(~self._is_set[places], threads, "reads a result that has no value yet")


def _flushed(numbers):
    if numbers.dtype != np.float32:
        return numbers
    return np.where(abs(numbers) < np.finfo(np.float32).tiny, 0 * numbers, numbers)
