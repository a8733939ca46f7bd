"""Records in, `Profile` out. Knows no framework."""
