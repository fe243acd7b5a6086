"""Translates FX graphs of ATen operators, for the `torch.compile` back end."""
