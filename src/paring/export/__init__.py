"""The deployable files, and their verification in ONNX Runtime."""
