"""The dual problem, the methods that solve it, and the certificate. Private."""
