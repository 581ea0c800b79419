"""The commands that stand in for LIBSVM's."""
