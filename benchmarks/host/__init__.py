"""The host's time for the passes that an H100 would run: `python -m benchmarks.host --help`."""
