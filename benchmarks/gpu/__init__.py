"""Tests jdnn on a GPU, and times it there beside PyTorch and torchvision."""
