"""The targets whose file is ONNX."""
