"""The study of Schuman et al. (2020)."""
