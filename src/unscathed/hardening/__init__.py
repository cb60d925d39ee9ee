"""Protection and repair of trained models."""
