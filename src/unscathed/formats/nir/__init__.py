"""NIR files: reading them as the framework that wrote them runs them, and writing ours for others."""
