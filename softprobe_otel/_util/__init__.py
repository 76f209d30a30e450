"""Plumbing that knows nothing of tapes."""
