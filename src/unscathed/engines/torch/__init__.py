"""The torch engine: any PyTorch module."""
