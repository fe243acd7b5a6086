"""The operators and macros of MIGraphX that the graph lacks, a family to a file."""
