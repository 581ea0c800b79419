"""Writes and reads fitted models: our own format, LIBSVM's, ONNX and C. This package is private."""
