"""Keeps credentials out of what is stored or sent."""
