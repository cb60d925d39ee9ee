"""SLAYER (Shrestha and Orchard, 2018)."""
