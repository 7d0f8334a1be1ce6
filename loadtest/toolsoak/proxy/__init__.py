"""`toolsoak proxy`: passes an agent's traffic through unchanged and judges it on the way."""
