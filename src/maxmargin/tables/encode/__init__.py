"""From columns to features and targets."""
