"""Data sets, and the files that they come in."""
