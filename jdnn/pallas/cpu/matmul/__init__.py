"""The matrix product that every convolution multiplies through."""
