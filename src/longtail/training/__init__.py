"""Trains a run: one trainer, three loops, and the backends that take the steps."""
