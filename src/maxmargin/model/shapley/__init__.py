"""Exact interventional Shapley values of a model's scores."""
