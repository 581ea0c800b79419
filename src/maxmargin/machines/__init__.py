"""One value for each formulation: the problems it poses, and how to read their solutions."""
