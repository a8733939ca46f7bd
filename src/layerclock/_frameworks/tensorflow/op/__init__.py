"""Find, compile and load the marker op."""
