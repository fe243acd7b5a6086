"""The version of the runtime and the compiler, which are released together."""

__version__ = "0.1.0"
