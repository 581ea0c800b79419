"""The course of a fit on centres."""
