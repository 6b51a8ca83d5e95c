"""Scores files with a run or a bundle, and measures the result."""
