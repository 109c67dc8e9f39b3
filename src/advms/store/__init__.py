"""Pools on disk."""
