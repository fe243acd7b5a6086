"""Helpers that emit MLIR: SSA values with operators, affine maps, loops and guards, and elementary functions."""
