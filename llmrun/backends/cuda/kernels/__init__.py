"""The GPU's kernels, in the DSL of `llmrun.compiler`. Each describes what one thread does.

A work item belongs to a thread block, and a warp takes the role of the CPU's 32-lane vector.
"""
