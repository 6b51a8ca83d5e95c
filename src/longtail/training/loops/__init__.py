"""The loops over epochs and over a stream, and what all loops share."""
