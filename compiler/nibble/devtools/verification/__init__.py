"""Checks a compiled program against the reference: end to end, and each kernel on the reference's own inputs."""
