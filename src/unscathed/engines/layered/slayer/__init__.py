"""SLAYER's spike-response networks."""
