"""Small event networks that are built to survive the loss of synapses."""
