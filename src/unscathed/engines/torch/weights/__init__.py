"""Where a module keeps its weights, and how faults reach them."""
