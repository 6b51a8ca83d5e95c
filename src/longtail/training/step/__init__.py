"""The backends that hold a model and take its steps."""
