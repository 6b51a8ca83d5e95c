"""From files to batches: readers, the feature spec, its inference, and shuffling. No torch."""
