"""The seam with transformers: what is overridden on the user's model, and how."""
