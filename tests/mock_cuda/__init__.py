"""A mock of CUDA, on which the real GPU path runs with no card. See README.md."""
