"""Runs the GPU's kernels on the CPU, for checks where there is no GPU.

Each thread is a coroutine that suspends at barriers and warp instructions. Blocks, warps and lanes
run in a shuffled order, shared memory starts with random bytes, and every access is checked.
"""
