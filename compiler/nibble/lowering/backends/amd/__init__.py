"""The back end for AMD's CDNA and RDNA GPUs."""
