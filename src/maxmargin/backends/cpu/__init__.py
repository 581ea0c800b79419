"""The back end that runs the native loops in this process."""
