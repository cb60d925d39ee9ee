"""A random recurrent network, of which only a linear readout is trained."""
