"""The results that users hold, and what a record means. It imports nothing of the layers above."""
