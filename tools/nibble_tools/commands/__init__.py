"""The driver's commands. Each module's `register` adds its own, and sets `command` to the function that runs it."""

from argparse import ArgumentParser
from collections.abc import Callable

AddCommand = Callable[[str, str], ArgumentParser]
"""Makes a command's parser from its name and summary."""
