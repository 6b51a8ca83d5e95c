"""Lookups in a bundle's rows: csrc/bindings/serving.cpp."""
