"""A fastai learner, on top of PyTorch."""
