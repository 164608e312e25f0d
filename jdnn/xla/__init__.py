"""The forms in plain `jax.numpy`: the route for every platform, and the kernels' reference."""
