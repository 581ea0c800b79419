"""Many fits that differ only in C and in their rows' weights."""
