"""Between the graph and the `migraphx` dialect, in both directions."""
