"""Runs: their config and folder, the trainer, metrics, and scoring with a trained model."""
