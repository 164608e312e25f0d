"""Every number that was chosen for speed, with the measurement behind it.

Kernels read one as an attribute of its module, while they are traced. That lets
`python -m benchmarks.planning constants` time it at half and at twice its value. A note such as
"Zen 5, ResNet 8x56x56x64: 1.12, 1.04" gives those two times, over the time at the value itself.

A number that follows from a format, an instruction or an error bound is not tuned, and stays with
its kernel. Sizes of scratch are fractions of the caches that `Target` lists.
"""
