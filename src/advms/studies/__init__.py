"""Sweeps over training radii, pool sizes and attacks, and choosing a pool from one."""
