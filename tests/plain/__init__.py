"""Slow, obvious twins of the fast paths, and ways to compare with them."""
