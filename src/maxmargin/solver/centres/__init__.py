"""The SVM restricted to the functions that a few centres span."""
