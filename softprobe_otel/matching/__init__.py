"""Turns a request into the key that it is matched by."""
