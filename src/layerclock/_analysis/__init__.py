"""Records in, `Profile` out; and comparisons. It knows no framework, and nothing of the runtime."""
