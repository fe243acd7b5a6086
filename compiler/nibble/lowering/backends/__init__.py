"""All the lowering that depends on the kind of machine."""
