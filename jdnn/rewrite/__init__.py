"""`accelerate`, which rewrites a JAX program so that it runs on jdnn's kernels."""
