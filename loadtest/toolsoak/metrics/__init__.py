"""Live figures: the running tally, and its Prometheus endpoint."""
