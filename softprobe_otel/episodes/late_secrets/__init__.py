"""Secrets that are recognised only after an entry that holds them was written."""
