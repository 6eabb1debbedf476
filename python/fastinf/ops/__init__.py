"""Each kernel on plain tensors."""
