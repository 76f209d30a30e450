"""Decides about connections and processes that no instrumentor tapes."""
