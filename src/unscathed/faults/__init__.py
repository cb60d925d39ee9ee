"""Sites, damage, storage formats, protection and the catalogue of faults."""

# Defining a fault registers its name.
from unscathed.faults import bit_faults, neuron_faults, synapse_faults  # noqa: F401
