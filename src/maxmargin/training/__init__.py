"""From a machine, data and settings to a fitted model. Private."""
