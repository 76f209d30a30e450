"""Records what a tool does to its arguments and to `self`, and does the same to them on replay."""

MUTATIONS = "mutations"  # the name of an entry's attachment, and of a field in a generator's step
LAST_MUTATIONS = "last_mutations"  # the attachment for the step in which a generator was closed or cancelled
