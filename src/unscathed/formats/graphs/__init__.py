"""What the readers of integer models share."""
