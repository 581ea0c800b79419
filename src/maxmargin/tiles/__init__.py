"""A kernel's lowered form, layouts of rows, tiles of its matrix, and their rounding. Private."""
