"""Groups of command-line options that several commands share, each with the code that acts on them."""
