"""Microkernels: the innermost loops that several kernels share, and the packing that they need."""
