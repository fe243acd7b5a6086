"""Public names for translating between the graph and the `migraphx` dialect."""
