"""What a run tells people: its progress, its history and its report."""
