"""Pallas kernels scheduled for a GPU: many small programs, each on a tile of points x channels.

Channels are the contiguous axis of every tile, so loads are 16 bytes wide when their count allows.
A gradient of x is added with atomics, so its last bits can differ from run to run.
"""
