"""The one transformer stack. It knows no model family and nothing of transformers."""
