"""Tasks: what a model's answers are, and how they are scored."""
