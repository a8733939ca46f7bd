"""`Profile` in, text out."""
