"""DeepSpeed-Inference's entry point."""
