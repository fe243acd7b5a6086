"""Readers that turn ONNX models, MIGraphX's programs and ATen graphs into Nibble's graph."""
