"""How a network's sites are laid out on a chip."""
