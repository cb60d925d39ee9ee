"""The single-fault shortcut for modules that can be traced."""
