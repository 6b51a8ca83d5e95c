"""From raw cells to keys: csrc/bindings/features.cpp."""
