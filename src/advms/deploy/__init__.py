"""Putting a pool to work: the inference server and ONNX export."""
