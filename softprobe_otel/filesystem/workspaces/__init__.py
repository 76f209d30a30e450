"""Seeded workspaces, with their checkpoints and forks."""
