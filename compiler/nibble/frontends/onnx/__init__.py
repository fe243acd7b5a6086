"""Reads ONNX models into the graph. Start at `model.load`; each family of operators is a file in `parsers`."""
