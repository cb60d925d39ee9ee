"""Data that comes piece by piece: from a torch Dataset or DataLoader, a list of batches, or a file on disk."""
