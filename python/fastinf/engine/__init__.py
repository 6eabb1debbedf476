"""The ragged engine: many sequences in one pass, over a paged cache."""
