"""Time layers alone, one or a grid of them. Knows no framework."""
