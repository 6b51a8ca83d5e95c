"""Tables and keys, with no torch."""

# Users' pickles name the classes of `admission`, `eviction`, `init` and `storage`: none may move.
