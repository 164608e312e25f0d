"""Runs the PTX that a card would get, in NumPy. docs/gpu.md says what that finds."""
