"""The event engine, evolution and the event scan, against TENNLab's RISP."""

import logging
from dataclasses import replace

import numpy as np
from sklearn.datasets import load_iris

import unscathed as us
from benchmarks.common import peer, random_network, random_spikes, seconds, show
from unscathed.models.encoders import SpikeEncoder
from unscathed.support import threads
from unscathed.training.aware import Aware
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.eons.genomes import as_network
from unscathed.training.trainer import TrainingSet

SIZES = {"small": (30, 60, 3, 50), "large": (124, 500, 20, 1000)}


def time_runs(risp, rng, size, samples, networks):
    """Seconds a sample: with prepared inputs, from a plain array, and in RISP."""

    def time_one(network, spikes):
        steps, prepared, theirs = network.steps, network.prepare(spikes), 0.0
        if risp:
            processor, events = risp.Risp(network), risp.events_of(spikes)
            assert np.array_equal(network.run(prepared, steps=steps).counts, processor.counts(events, steps))
            theirs = seconds(lambda: processor.counts(events, steps), 0.05)
        ours = [seconds(lambda given=given: network.run(given, steps=steps), 0.05) for given in (prepared, spikes)]
        return *ours, theirs

    times = [time_one(random_network(rng, *size), random_spikes(rng, samples)) for _ in range(networks)]
    return np.mean(times, axis=0) / samples


def runs(risp, rng):
    for name, size in SIZES.items():
        prepared, plain, theirs = time_runs(risp, rng, size, samples=100, networks=10)
        show(f"run, {name} network, prepared inputs, a sample", prepared, theirs, "RISP")
        show(f"run, {name} network, plain array, a sample", plain, theirs, "RISP")
    for name, size in SIZES.items():
        _, plain, theirs = time_runs(risp, rng, size, samples=1, networks=5)
        show(f"run, {name} network, one sample alone, plain array", plain, theirs, "RISP")
    _, plain, theirs = time_runs(risp, rng, (10_000, 50_000, 20, 100), samples=32, networks=1)
    show("run, 10,000 neurons, 50,000 synapses, 100 steps, a sample of 32", plain, theirs, "RISP")


def generation(risp, X, y):
    """One resilient generation, a hundred generations in. RISP's networks are loaded before it is timed."""
    trainer, checkpointer = us.EONS(), Checkpointer(0)
    encoder = SpikeEncoder.fit(
        X, spikes=trainer.spikes, gap=trainer.gap, ranges=trainer.ranges, complement=trainer.complement
    )
    evolution = trainer.start(TrainingSet(X, y, 3, Aware.parse("synapse-dead:0.3"), checkpointer), encoder)
    rng, shape, theirs = checkpointer.rng("benchmark"), evolution.fitness.shape, None
    for _ in range(100):
        evolution.advance(rng)
    genomes = [array.copy() for array in evolution.genomes]

    def advance():
        for array, saved in zip(evolution.genomes, genomes, strict=True):
            array[...] = saved
        evolution.advance(rng)

    if risp:
        members = range(trainer.population)
        processors = [risp.Risp(as_network(shape, evolution.genomes, k, trainer.steps)) for k in members]
        events = risp.events_of(np.asarray(encoder(X)))
        theirs = seconds(lambda: [each.counts(events, trainer.steps) for each in processors])
    show("a resilient generation (RISP: one evaluation of it)", seconds(advance), theirs, "RISP")


def scan(risp, rng, model, X, y):
    """RISP is timed on a sample of the faults, each loaded beforehand, and scaled to all of them."""
    network, theirs = model.network, None
    synapses = len(network.weights)
    if risp:
        events, processors = risp.events_of(np.asarray(model.encode(X))), []
        for dead in rng.choice(synapses, 20, replace=False):
            fields = ("sources", "targets", "weights", "delays")
            rest = {field: np.delete(getattr(network, field), dead) for field in fields}
            processors.append(risp.Risp(replace(network, **rest)))
        theirs = synapses / 20 * seconds(lambda: [each.counts(events, network.steps) for each in processors])
    ours = seconds(lambda: us.scan(model, X, y))
    show(f"scan, {synapses} synapses of a reservoir, {len(y)} samples", ours, theirs, "RISP")
    many, labels = np.tile(X, (10, 1)), np.tile(y, 10)
    show(f"scan, the same on {len(labels):,} samples", seconds(lambda: us.scan(model, many, labels)))


def cores(model, X, y):
    if threads.cores() < 2:
        print("There is one core, so two are not timed.")
        return
    X, y = np.tile(X, (10, 1)), np.tile(y, 10)
    rates = np.arange(11) / 10
    one, two = (seconds(lambda jobs=jobs: us.sweep(model, X, y, rates=rates, trials=100, jobs=jobs)) for jobs in (1, 2))
    show(f"sweep, a reservoir, {len(y):,} samples, 100 trials, two cores", two, one, "one core")


def main():
    logging.getLogger("unscathed").setLevel(logging.ERROR)
    risp, rng = peer("benchmarks.risp_peer"), np.random.default_rng()
    X, y = load_iris(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(y))[:100]
    X, y = X[rows], y[rows]
    reservoir = us.Reservoir(random_state=0).fit(X, y).model_
    with threads.limited(1):
        runs(risp, rng)
        generation(risp, X, y)
        scan(risp, rng, reservoir, X, y)
    cores(reservoir, X, y)


if __name__ == "__main__":
    main()
