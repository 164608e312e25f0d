"""Moves tiles between arrays in any layout and scratch that has the channels in its lanes.

A kernel that works on such scratch needs no code for layouts, types or padding. It names a `Run`
of pixels and one of its `ChannelTiles`, and calls `read_run` or `write_run`.
"""
