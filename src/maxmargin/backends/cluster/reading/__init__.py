"""From Dask collections to partitions, each row beside its own target and weight."""
