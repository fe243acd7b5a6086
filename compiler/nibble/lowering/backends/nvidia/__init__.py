"""The back end for NVIDIA's Hopper."""
