"""Adversarial training of a pool, one member at a time."""
