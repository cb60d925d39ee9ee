"""The spiking libraries, one adapter a file, and what they have in common."""
