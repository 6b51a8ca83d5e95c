"""Scores requests with a bundle, in this process or behind a server. No torch."""
