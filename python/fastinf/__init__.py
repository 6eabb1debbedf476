"""Hugging Face models on hand-written fused kernels."""
