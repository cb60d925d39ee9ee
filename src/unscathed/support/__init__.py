"""Errors, limits, files and threads: what every layer needs."""
