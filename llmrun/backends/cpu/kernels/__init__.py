"""The CPU's kernels. Each computes one work item, independently of threads and models."""
