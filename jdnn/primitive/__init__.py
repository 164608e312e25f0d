"""The one primitive, its rules for JAX's transformations, and its lowering. Knows no operator."""
