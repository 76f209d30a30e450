"""Files: what a recording learns of the disk, the shadow tree that a replay works in, and seeded workspaces."""
