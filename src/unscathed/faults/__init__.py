"""Sites, damage, storage formats, protection and the catalogue of faults."""

import unscathed.support.kernel_cache  # noqa: F401

# Defining a fault registers its name.
from unscathed.faults import bit_faults, neuron_faults, synapse_faults, transient_faults  # noqa: F401
