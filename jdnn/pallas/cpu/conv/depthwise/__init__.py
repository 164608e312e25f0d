"""The "depthwise" schedule, for groups so narrow that a GEMM would leave most lanes idle."""
