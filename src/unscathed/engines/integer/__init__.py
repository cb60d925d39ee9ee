"""The fixed engine: integer feed-forward networks."""
