"""Export to ONNX, as plain float64 arithmetic."""
