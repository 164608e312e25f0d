"""Pallas kernels scheduled for a GPU: a grid point is one thread, with 16 bytes of channels.

Neighbouring threads have neighbouring channels, so a warp reads whole cache lines. A scatter adds
with atomics, so its last bits can differ from run to run.
"""
