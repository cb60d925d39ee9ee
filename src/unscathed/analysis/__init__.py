"""Statistics over trial tables."""
