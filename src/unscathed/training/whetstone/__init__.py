"""Whetstone (Severa et al., 2019)."""
