"""Compares each route with the XLA route, on random calls with hostile data."""
