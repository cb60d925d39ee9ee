"""Sweeps, comparisons and scans; their folders and executors."""
