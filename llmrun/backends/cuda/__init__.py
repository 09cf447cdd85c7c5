"""The NVIDIA GPU backend, which sums in the CPU's order. See docs/cuda.md."""
