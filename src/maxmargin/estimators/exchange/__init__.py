"""Estimators to and from files and scikit-learn."""
