"""Tables and sentences for a terminal or a notebook."""
