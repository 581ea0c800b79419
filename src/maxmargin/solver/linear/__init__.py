"""The methods that keep w, and so cost time in proportion to the non-zeros of the data."""
