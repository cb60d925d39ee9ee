"""The two papers as study files, with their tables and figures."""
