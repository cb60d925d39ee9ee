"""Finding a module's neurons, and changing their outputs."""
