"""The primitive that every operator is built on, its forms, and their XLA versions."""
