"""The modules of Flax and Equinox, which JAX makes anew in every trace."""
