"""What `accelerate` takes, and what it stores.

These follow from estimates, and have not been swept. On Zen 3 a kernel takes about 70 ms to compile
and 2 µs to launch, and a store with its later load takes about as long as 40 vector instructions.
"""

# A convolution with fewer products runs about as soon on XLA, and need not be compiled.
FEWEST_PRODUCTS = 1 << 15
# Likewise for the elements under a sum or a pool.
FEWEST_ELEMENTS = 1 << 13
# A filters' gradient may have so many taps, even where its cotangent has fewer pixels.
SMALL_FILTER = 64
# A kernel's compile time grows with the taps.
MOST_TAPS = 1024
# A value that several kernels need is stored if computing it again reads so many arrays,
MOST_READS = 3
# or takes more instructions than this.
MOST_INSTRUCTIONS = 40
# Elementwise steps in a convolution's epilogue, whose code a kernel may have several times.
LONGEST_EPILOGUE = 48
# A matrix product is taken for its epilogue only with so many rows and products.
FEWEST_ROWS, FEWEST_DENSE_PRODUCTS = 16, 1 << 24
