"""Callbacks for the trainers on top of PyTorch. Their steps are timed as any loop's are."""
