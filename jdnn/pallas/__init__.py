"""Pallas kernels, and the backend that compiles them for the CPU."""
