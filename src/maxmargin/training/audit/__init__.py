"""Judges a model afresh, from its coefficients and its training data."""
