"""Labelled speech."""
