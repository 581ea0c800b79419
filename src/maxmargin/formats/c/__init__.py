"""Exports a model as a C99 file and its header, from the templates in `templates/`."""
