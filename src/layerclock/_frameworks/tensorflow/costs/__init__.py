"""`costs=True`: count the ops of a step, eager or traced, and measure the roofline."""
