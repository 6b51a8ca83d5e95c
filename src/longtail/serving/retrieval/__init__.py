"""Finds the best items for a user, or the most like an item. It needs no torch."""
