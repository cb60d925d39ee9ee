"""TENNLab's RISP processor through its own Python bindings, where they can be imported."""

from typing import Any

import neuro
import numpy as np
import risp

from unscathed.engines.event.network import EventNetwork
from unscathed.formats.tennlab import to_tennlab
from unscathed.models.model import Model


def events_of(spikes: np.ndarray) -> list[list[Any]]:
    """Each sample's spikes as RISP's objects. Making them is never timed."""
    return [[neuro.Spike(int(c), int(t), float(each[t, c])) for t, c in np.argwhere(each)] for each in spikes]


class Risp:
    def __init__(self, network: EventNetwork) -> None:
        content = to_tennlab(Model(network))
        self.network = neuro.Network()
        self.network.from_json(content)
        self.processor = risp.Processor(content["Associated_Data"]["proc_params"])
        self.load()

    def load(self) -> None:
        if not self.processor.load_network(self.network):
            raise RuntimeError("RISP refused the network")
        neuro.track_all_output_events(self.processor, self.network)

    def counts(self, events: list[list[Any]], steps: int) -> list[list[int]]:
        processor, counts = self.processor, []
        for spikes in events:
            processor.clear_activity()
            processor.apply_spikes(spikes)
            processor.run(steps)
            counts.append(processor.output_counts())
        return counts
