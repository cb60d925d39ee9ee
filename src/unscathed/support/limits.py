"""Sizes past which input is refused before memory is spent on it. docs/formats.md lists them."""

from unscathed.support.errors import InputError

TEXT_BYTES = 2**30
ARRAY_BYTES = 2**34
INTEGER_MODEL_BYTES = 2**30
NEURONS = 1_000_000
SYNAPSES = 50_000_000
DELAY = 100_000
NEURON_STEPS_IN_FLIGHT = 2**26
STEPS = 1_000_000
TRIALS = 100_000_000
CLASSES = 10_000
CATEGORIES = 1000
SHEET_CELLS = 100_000_000
LAYER_WIDTH = 2**24
WEIGHTS = 2**30
LAYERS = 10_000
SIGNAL = 2**25
OPERATIONS = 2**37


def check_limit(what: str, size: float, limit: int) -> None:
    if size > limit:
        raise InputError(f"{what} is {size:,.0f}, past the limit of {limit:,}.")
