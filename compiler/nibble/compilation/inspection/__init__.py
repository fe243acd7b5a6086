"""Collects what `nibble explain` reports about one kernel, inside a worker process."""
