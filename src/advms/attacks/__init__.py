"""Searches for inputs that fool a pool."""
