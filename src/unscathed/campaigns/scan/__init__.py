"""The effect of every single fault."""
