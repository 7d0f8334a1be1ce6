"""`toolsoak bundle`: a bug report that shows the damage and nothing private."""
