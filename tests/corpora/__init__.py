"""Two seeded, model-labelled corpora: credentials in context, and ordinary data that resembles them."""
