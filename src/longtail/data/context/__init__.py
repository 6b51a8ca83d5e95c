"""What a model knows of a row besides the row itself: side tables, and its user's history."""
