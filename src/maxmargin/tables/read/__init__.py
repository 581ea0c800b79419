"""From a file to columns."""
