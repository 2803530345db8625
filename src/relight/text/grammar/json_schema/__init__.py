"""Rewrites a JSON schema into one that llguidance enforces, and whose values all satisfy the original."""
