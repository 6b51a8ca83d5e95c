"""A run's config: its sections, and how it is built, resolved and resumed."""
