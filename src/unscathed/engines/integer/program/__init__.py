"""A graph laid out for the kernels, and running it under damage."""
