"""The commands on tables."""
