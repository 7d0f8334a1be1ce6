"""The run folder: the one source of every figure."""
