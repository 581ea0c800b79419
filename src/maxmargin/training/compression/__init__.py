"""Turns a fitted kernel model into one on far fewer centres."""
