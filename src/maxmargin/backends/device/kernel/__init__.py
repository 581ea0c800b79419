"""A lowered kernel on a device: its tables of rows, their bounds, and its plain form."""
