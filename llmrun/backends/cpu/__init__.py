"""The CPU's kernels, their lowering, and the executors that run them."""
