"""Finds tool calls that are right one at a time and corrupt under load."""

__version__ = "0.1.0"
