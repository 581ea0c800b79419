"""Sigmoids that turn the scores of class pairs into probabilities."""
