"""EONS: evolving the structure and the parameters of an event network."""
