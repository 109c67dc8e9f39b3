"""How robust a pool is: scoring, the audit and its sanity checks."""
