"""Holds back a version that is clearly worse than what is served."""
