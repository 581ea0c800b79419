"""Dask collections as the input of estimators."""
