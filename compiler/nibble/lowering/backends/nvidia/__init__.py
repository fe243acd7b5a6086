"""The inner loops in which Hopper differs in kind: asynchronous copies, `wgmma`, and weights widened in registers."""
