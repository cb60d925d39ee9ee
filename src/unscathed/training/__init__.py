"""The training methods, each a scikit-learn classifier."""
