"""Recognising the rows that a model has learned from."""
