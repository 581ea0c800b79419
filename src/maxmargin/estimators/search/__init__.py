"""Cross-validation over a grid, and paths over C."""
