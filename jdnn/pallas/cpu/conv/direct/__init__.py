"""The "direct" schedule: an implicit GEMM, whose sums stay in registers over all taps."""
