"""The command-line tools: `nibble`, `nibble-opt` and `nibble-update-checks`."""
