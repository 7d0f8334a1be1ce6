"""The server under test: how to reach it, what it is, and its own metrics."""
