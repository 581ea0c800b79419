"""A user's table to columns, and columns to features. Private."""
