"""Our own format, which holds data and never code."""
