"""Runs a bundle's dense networks, doing once whatever rows have in common."""
