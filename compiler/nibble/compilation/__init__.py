"""Turns a graph into an executable: stages, worker processes and the kernel cache."""
