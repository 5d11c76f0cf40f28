"""What the targets whose file is ONNX share."""
