"""From the `migraphx` dialect to machine code. This imports MLIR, so only workers and `nibble.embedding` load it."""
