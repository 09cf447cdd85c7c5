"""The data layouts and kernels that the CPU and the GPU share."""
