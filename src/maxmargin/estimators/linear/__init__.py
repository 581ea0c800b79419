"""The estimators that keep w."""
