"""The GPU benchmark: `python -m benchmarks --help`."""
