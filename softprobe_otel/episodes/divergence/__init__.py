"""A replay that takes another route than its recording: the consistent world, `fork_at` and `out`."""
