"""Where the rows, the coefficients and the gradient live. Private."""
