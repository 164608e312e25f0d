"""Moves tiles between arrays in any layout and a kernel's registers or scratch."""
