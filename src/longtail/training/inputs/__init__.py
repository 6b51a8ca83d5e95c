"""A run's data: files that are split and passed over in epochs, or a feed that has no end."""
