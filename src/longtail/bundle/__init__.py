"""A bundle's format, its writer, and its versions. docs/bundle-format.md specifies it. No torch."""
