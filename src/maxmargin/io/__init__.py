"""Where the pickles of release 0.1.0 look for the classes of a table's encoding."""
