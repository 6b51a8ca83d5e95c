"""Reads and writes files: CSV, JSON Lines, Parquet and Arrow, at paths and URLs."""
