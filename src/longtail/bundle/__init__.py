"""A bundle's format, its writer, and its versions. docs/bundles.md specifies it. No torch."""
