"""The back end that spreads a problem's rows over the workers of a Dask cluster. Private."""
