"""The cases that TENNLab recorded from its own processor, replayed command by command."""

import re
from dataclasses import replace

import numpy as np
import pytest

import unscathed as us

NOISY = (29, 32)
CASES = [*range(1, 44), 51, 52]


class Replay:
    """Holds the inputs that are still to come, and checks each answer against the next recorded lines."""

    def __init__(self, folder):
        self.folder = folder
        self.lines = iter((folder / "correct_output.txt").read_text().splitlines())

    def load(self, name):
        network = us.load(self.folder / name).network
        self.ids = list(range(len(network.thresholds))) if network.ids is None else network.ids.tolist()
        self.network, self.outputs = network, [(self.ids[neuron], neuron) for neuron in network.outputs]
        self.clear()

    def clear(self):
        self.pending, self.state = [], True

    def apply(self, node, time, value, raw=False):
        rules = self.network.processor.input_rules
        amount = (rules.raw_amounts if raw else rules.amounts)(np.array(float(value)))
        channel = self.network.inputs.tolist().index(self.ids.index(int(node)))
        self.pending.append((int(time), channel, float(amount)))

    def run(self, steps):
        processor = self.network.processor
        length = steps + processor.run_time_inclusive
        # Several inputs can fall on one step of one neuron, so they are given as their summed charge.
        charge = np.full((1, max(length, 1), len(self.network.inputs)), np.nan)
        for time, channel, amount in self.pending:
            if time < length:
                charge[0, time, channel] = np.nan_to_num(charge[0, time, channel]) + amount
        self.pending = [(time - length, *rest) for time, *rest in self.pending if time >= length]
        network = self.network
        if processor.inputs_from_weights:
            network = replace(network, processor=replace(processor, inputs_from_weights=False))
        inputs = network.prepare(charge, raw=True)
        self.last = network.run(inputs, steps, raster=True, charges=True, state=self.state)
        self.state = self.last.state

    def recorded(self, node):
        label, _, value = next(self.lines).rpartition(":")
        assert int(re.search(r"\d+", label)[0]) == node
        return value.strip()

    def command(self, name, *words):
        match name:
            case "ML":
                self.load(*words)
            case "AS" | "ASV":
                for first in range(0, len(words), 3):
                    self.apply(*words[first : first + 3], raw=name == "ASV")
            case "ASR":
                for time in np.flatnonzero([digit == "1" for digit in words[1]]):
                    self.apply(words[0], time, 1)
            case "RUN":
                self.run(int(words[0]))
            case "CA" | "CLEAR-A" | "C":
                self.clear()
            case "OC":
                assert [int(self.recorded(node)) for node, _ in self.outputs] == self.last.counts[0].tolist()
            case "OT":
                for node, neuron in self.outputs:
                    times = [float(time) for time in self.recorded(node).split()]
                    assert times == np.flatnonzero(self.last.raster[0, :, neuron]).tolist()
            case "GSR":
                for node, fired in zip(self.ids, self.last.raster[0].T, strict=True):
                    assert self.recorded(node).rstrip("0") == "".join("01"[int(f)] for f in fired).rstrip("0")
            case "NCH":
                for node in map(int, words or self.ids):
                    charge = self.last.charges[0, self.ids.index(node)]
                    assert float(self.recorded(node)) == pytest.approx(charge, rel=1e-5, abs=1e-9)
            case "GT":
                assert next(self.lines) == f"time: {0 if self.state is True else self.state.time:.1f}"
            case _:
                assert name == "Q"


@pytest.mark.parametrize("case", [case for case in CASES if case not in NOISY])
def test_recorded_output(outside_data, case):
    replay = Replay(outside_data / "risp" / f"{case:02}")
    for line in (replay.folder / "processor_tool.txt").read_text().splitlines():
        if words := line.partition("#")[0].split():
            replay.command(*words)
    assert not "".join(replay.lines).strip()


@pytest.mark.parametrize("case", NOISY)
def test_noise_is_refused_by_name(outside_data, case):
    with pytest.raises(us.InputError, match=r"noisy_stddev|stds"):
        us.load(outside_data / "risp" / f"{case:02}" / "tmp_network.txt")
