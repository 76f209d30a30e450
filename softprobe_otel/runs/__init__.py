"""Begins, joins, seals and judges a run. This is the one place where features are assembled."""
