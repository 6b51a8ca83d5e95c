"""Bundles, and the predictor and the server that read them. Nothing here imports torch."""
