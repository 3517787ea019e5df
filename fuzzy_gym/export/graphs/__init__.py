"""A policy's arithmetic as an ONNX graph."""
