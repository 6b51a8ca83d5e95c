"""Publishes a model while it trains, unless the gate finds it clearly worse."""
