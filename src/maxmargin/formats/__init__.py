"""A fitted model to and from a file. Private."""
