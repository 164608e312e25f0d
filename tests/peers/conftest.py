import benchmarks  # noqa: F401  Turns off the peers' usage reports before a test imports them.
