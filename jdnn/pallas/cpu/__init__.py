"""Pallas kernels scheduled for a CPU: few large grid points, and vectors along channels."""
