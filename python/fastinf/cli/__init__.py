"""The `fastinf` and `fastinf-report` commands. Slow imports wait until a command needs them."""
