"""Checks the CPU's choices: of schedule, of tuned constants, and of grids for many cores."""
