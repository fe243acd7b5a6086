"""The launch plan: which kernels run, in what order, on which buffers."""
