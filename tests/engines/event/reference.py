"""A plain, slow simulator of RISP's rules, and random networks to hold the kernel to it."""

import math

import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor
from unscathed.faults.damage import Damage
from unscathed.faults.editing import damaged
from unscathed.faults.sampling import as_indices, subkey, uniform


def any_network(rng, neurons=None, synapses=None, steps=None, **settings):
    """Every setting at random. Floats are eighths, whose sums are exact in any order."""
    neurons = neurons or int(rng.integers(5, 12))
    synapses = synapses or int(rng.integers(1, 3 * neurons))
    discrete, top = settings.get("discrete", bool(rng.random() < 0.7)), int(rng.choice([1, 7, 127]))
    unit = 1 if discrete else 8
    table = tuple(np.sort(rng.integers(-top * unit, top * unit + 1, 5) / unit).tolist()) * int(rng.random() < 0.25)
    chosen = {
        "discrete": discrete,
        "min_weight": min(table, default=-top),
        "max_weight": max(table, default=top),
        "min_threshold": -top,
        "max_threshold": top,
        "min_potential": -int(rng.integers(0, top + 1)),
        "max_delay": int(rng.choice([2, 5, 15])),
        "leak_mode": str(rng.choice(["none", "all", "configurable"])),
        "spike_value_factor": float(top),
        "weights": table,
        "inputs_from_weights": bool(table) and bool(rng.random() < 0.5),
    }
    for flag in ("threshold_inclusive", "run_time_inclusive", "fire_like_ravens"):
        chosen[flag] = bool(rng.random() < 0.5)
    processor = Processor(**chosen | settings)
    sources, targets = np.divmod(rng.choice(neurons**2, synapses, replace=False), neurons)
    weights = rng.integers(-top * unit // 2, top * unit + 1, synapses) / unit
    order = rng.permutation(neurons)
    return EventNetwork(
        thresholds=rng.integers(-top * unit // 4, top * unit + 1, neurons) / unit,
        leaky=rng.random(neurons) < 0.4,
        sources=sources,
        targets=targets,
        weights=rng.integers(0, len(table), synapses) if table else weights,
        delays=rng.integers(1, processor.max_delay + 1, synapses),
        inputs=order[:2],
        outputs=order[1:4] if rng.random() < 0.3 else order[2:4],
        processor=processor,
        steps=steps,
    )


def any_spikes(rng, network, samples, steps):
    events = rng.random((samples, steps, len(network.inputs))) < 0.4
    return events * (rng.integers(1, 9, events.shape) / 8 if rng.random() < 0.5 else rng.choice([0.5, 1.0]))


def _input_charge(processor, value, raw):
    if processor.inputs_from_weights:
        size = len(processor.weights)
        return processor.weights[int(value) if raw else min(int(value * size), size - 1)]
    if raw:
        return value
    return math.floor(value * processor.factor) if processor.discrete else value * processor.factor


def _chip(network, edits):
    """The synapses, thresholds and neuron faults under some edits."""
    sites, by_group = network.sites, Damage(tuple(edits)).by_group()
    weights, delays = (damaged(sites[name], by_group.get(name, [])) for name in ("synapses", "synapses.delay"))
    if table := network.processor.weights:
        weights = [table[min(int(weight), len(table) - 1)] for weight in weights]
    removals = [edit for edit in by_group.get("synapses", []) if edit.operation == "remove"]
    dead = {site for edit in removals for site in as_indices(edit.index)}
    every = zip(network.sources.tolist(), network.targets.tolist(), weights, map(int, delays), strict=True)
    synapses = [synapse for site, synapse in enumerate(every) if site not in dead]
    thresholds, faults = network.thresholds.copy(), []
    for role, neurons in network.members.items():
        if name := (len(neurons) and f"{role}.threshold"):
            thresholds[neurons] = damaged(sites[name], by_group.get(name, []))
        for edit in by_group.get(role, []):
            hit = neurons[edit.index].tolist()
            faults += [(n, edit, x) for n, x in zip(hit, np.broadcast_to(edit.operand, len(hit)).tolist(), strict=True)]
    return synapses, thresholds.tolist(), faults


def _sent(edit, operand, fired, neuron, step, sample):
    sample += edit.first_sample
    if edit.operation == "drop":
        return fired and uniform(subkey(subkey(edit.key, neuron), step), sample) >= operand
    if edit.operation == "random":
        return int(subkey(subkey(edit.key, neuron), sample // 64 * 64)) >> sample % 64 & 1
    return round({"remove": 0, "set": operand, "add": fired + operand, "scale": fired * operand}[edit.operation]) > 0


def simulate(network, spikes, steps, damage=None, sample=0, raw=False):
    """One sample's counts, raster and final charges."""
    processor, neurons = network.processor, len(network.thresholds)
    leaky = {"none": [False] * neurons, "all": [True] * neurons}.get(processor.leak_mode, network.leaky)
    charges, unreset, history, chips = [0.0] * neurons, [], [], {}
    for step in range(steps + processor.run_time_inclusive):
        edits = tuple(edit for edit in (damage.edits if damage else ()) if edit.holds_at(step))
        if edits not in chips:
            chips[edits] = _chip(network, edits)
        synapses, thresholds, faults = chips[edits]
        for neuron in unreset:
            charges[neuron] = 0.0
        events, fired, unreset = [], [False] * neurons, []
        for neuron, value in zip(network.inputs, spikes[step] if step < len(spikes) else [], strict=False):
            if not np.isnan(value) if raw else value > 0:
                events.append((neuron, _input_charge(processor, value, raw)))
        events += [(to, w) for source, to, w, delay in synapses if delay <= step and history[step - delay][source]]
        for neuron, amount in events:
            charges[neuron] += amount
        for neuron in {neuron for neuron, _ in events}:
            level = thresholds[neuron]
            if not processor.threshold_inclusive:
                level = math.floor(level) + 1 if processor.discrete else level + 1e-7
            elif processor.discrete:
                level = math.ceil(level)
            fired[neuron] = bool(charges[neuron] >= level)
            if fired[neuron] and processor.fire_like_ravens:
                unreset.append(neuron)
            elif fired[neuron]:
                charges[neuron] = 0.0
            charges[neuron] = 0.0 if leaky[neuron] else max(charges[neuron], processor.min_potential)
        for neuron, edit, operand in faults:
            fired[neuron] = bool(_sent(edit, operand, fired[neuron], neuron, step, sample))
        history.append(fired)
    raster = np.array([[False] * neurons, *history[:-1]] if processor.fire_like_ravens else history)
    return raster[:, network.outputs].sum(axis=0), raster, np.array(charges)
