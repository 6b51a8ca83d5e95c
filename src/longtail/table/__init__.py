"""Tables and keys, with no torch."""
