"""Kernel values for `certify`: by the plain formulas, with nothing of the solver's. Private."""
