"""The `llvm` stage, and code generation from it."""
