"""A model, what it is scored by, and scoring it under damage."""
