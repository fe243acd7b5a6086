"""Cuts the graph into kernels: `grouping` and `merging` decide, and `outlining` makes a module of each."""

from nibble.passes.fusion.grouping import MOST_DIVISIONS, MOST_OPERATORS, is_free
from nibble.passes.fusion.obstacles import Obstacle
from nibble.passes.fusion.outlining import fuse, kernel_name, obstacles_of

__all__ = ["MOST_DIVISIONS", "MOST_OPERATORS", "Obstacle", "fuse", "is_free", "kernel_name", "obstacles_of"]
