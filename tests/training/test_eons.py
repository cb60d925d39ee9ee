from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_iris

import unscathed as us
from unscathed.models.encoders import SpikeEncoder
from unscathed.support import progress
from unscathed.training.aware import Aware
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.eons import breeding
from unscathed.training.eons.genomes import Genomes, GenomeShape, as_network, blank, count_hidden
from unscathed.training.spike_margin import ACCURACY, MARGIN, mean_credit
from unscathed.training.trainer import TrainingSet

X, y = load_iris(return_X_y=True)
SHAPE = GenomeShape(inputs=3, outputs=2, hidden=12, synapses=60, max_delay=9)


def random_genomes(rng, count, shape=SHAPE):
    genomes = blank(shape, count)
    for member in range(count):
        breeding.start_afresh(rng, shape, genomes, member)
    return genomes


def links(genomes, member):
    return {tuple(synapse) for synapse in genomes.synapses[member, : genomes.sizes[member]].tolist()}


def evolved(aware, **settings):
    trainer = us.EONS(population=12, **settings)
    training = TrainingSet(X, y, 3, aware and Aware.parse(aware), Checkpointer(0))
    evolution, rng = trainer.start(training, SpikeEncoder.fit(X, gap=3)), np.random.default_rng(0)
    for _ in range(30):
        evolution.advance(rng)
    return evolution.genomes, evolution.fitness


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (breeding.ADD_NEURON, {"neuron added", "synapse added"}),
        (breeding.DELETE_NEURON, {"neuron lost", "synapse lost"}),
        (breeding.ADD_SYNAPSE, {"synapse added"}),
        (breeding.DELETE_SYNAPSE, {"synapse lost"}),
        (breeding.CHANGE_NEURON, {"threshold"}),
        (breeding.CHANGE_SYNAPSE, {"weight or delay"}),
        (breeding.CHANGE_NETWORK, {"floor"}),
    ],
)
def test_each_mutation_does_its_own_job(kind, expected):
    rng = np.random.default_rng(kind)
    before = random_genomes(rng, 40)
    after, seen = Genomes(*(array.copy() for array in before)), set()
    for member in range(40):
        breeding.mutate(rng, SHAPE, after, member, kind)
        old, new = before.thresholds[member], after.thresholds[member]
        was, now = ({link[:2]: link[2:] for link in links(each, member)} for each in (before, after))
        changes = {
            "neuron added": np.any((old == 0) & (new > 0)),
            "neuron lost": np.any((old > 0) & (new == 0)),
            "threshold": np.any((old > 0) & (new > 0) & (old != new)),
            "synapse added": now.keys() - was.keys(),
            "synapse lost": was.keys() - now.keys(),
            "weight or delay": any(was[pair] != now[pair] for pair in was.keys() & now.keys()),
            "floor": before.floors[member] != after.floors[member],
        }
        seen |= {name for name, happened in changes.items() if happened}
    assert seen == expected


def test_crossover_mixes_parents_and_merging_unites_them():
    rng = np.random.default_rng(0)
    parents, children, mixed = random_genomes(rng, 2), blank(SHAPE, 1), 0
    hers, his = links(parents, 0), links(parents, 1)
    for _ in range(20):
        breeding.cross(rng, SHAPE, parents, (0, 1), children, 0)
        assert links(children, 0) <= hers | his
        mixed += bool(links(children, 0) - hers and links(children, 0) - his)
    assert mixed > 15
    breeding.merge(parents, (0, 1), children, 0)
    assert {link[:2] for link in links(children, 0)} == {link[:2] for link in hers | his}
    assert hers <= links(children, 0)


@pytest.mark.parametrize("shape", [SHAPE, GenomeShape(1, 2, 1, 1, 1), GenomeShape(2, 2, 2, 4, 3)])
def test_every_child_is_a_valid_network(shape):
    rng, rules = np.random.default_rng(0), breeding.Rules(2, 2, 3, 0.4, 0.3, 8)
    parents = random_genomes(rng, 12, shape)
    for _ in range(60):
        children, ranking = blank(shape, 12), rng.permutation(12)
        breeding.breed(rng, shape, rules, parents, ranking, children)
        assert [links(children, k) for k in range(2)] == [links(parents, k) for k in ranking[:2]]
        for member in range(12):
            assert all(children.thresholds[member, list(link[:2])].all() for link in links(children, member))
            network = as_network(shape, children, member, 10)
            assert len(network.members["hidden"]) == count_hidden(shape, children.thresholds[member]) >= 1
            assert 1 <= len(network.weights) <= shape.synapses
            assert network.delays.max() <= shape.max_delay
        parents = children


def test_a_tournament_is_won_as_if_entrants_were_drawn():
    rng = np.random.default_rng(0)
    ours = [breeding.tournament(rng, 20, 4) for _ in range(4000)]
    plain = [np.sort(rng.choice(20, 4, replace=False))[min(rng.geometric(0.9) - 1, 3)] for _ in range(4000)]
    assert stats.ks_2samp(ours, plain).pvalue > 0.01


def test_credit_agrees_with_the_decoder_on_ties():
    rng = np.random.default_rng(0)
    counts, truth = rng.integers(0, 3, (500, 4), np.int32), rng.integers(0, 4, 500)
    assert mean_credit(counts, truth, ACCURACY) == np.mean(counts.argmax(axis=1) == truth)
    credit = [mean_credit(np.array([[5, own]], np.int32), np.array([1]), MARGIN) for own in range(12)]
    assert credit == sorted(credit)
    assert credit[0] == 0 < credit[5] < 0.5 < credit[6] < credit[-1] == 1


def test_plain_fitness_is_accuracy_less_the_penalty():
    genomes, fitness = evolved(None, fitness="accuracy", size_penalty=0.001)
    for member, value in enumerate(fitness(genomes, np.random.default_rng(0))):
        network = as_network(fitness.shape, genomes, member, fitness.steps)
        accuracy = np.mean(network.respond(fitness.inputs).argmax(axis=1) == fitness.y)
        assert value == pytest.approx(accuracy - 0.001 * (len(network.weights) + len(network.members["hidden"])))


@pytest.mark.parametrize("fault", ["synapse-dead", "synapse-dead,count=binomial,share=0.5", "neuron-dead"])
def test_resilient_fitness_is_equation_2_under_the_damage_of_a_sweep(fault):
    genomes, fitness = evolved(f"{fault}:0.3", fitness="accuracy", omega=0.2)
    rng = np.random.default_rng(0)
    for member, value in enumerate(replace(fitness, copies=1000)(genomes, rng)):
        network = as_network(fitness.shape, genomes, member, fitness.steps)
        (chunk,) = network.evaluate(fitness.inputs, [us.Damage(), *fitness.aware.draw(network.sites, rng, 1000)])
        sound, *damaged = (chunk.values.argmax(axis=2) == fitness.y).mean(axis=1)
        error = np.std(damaged) * np.sqrt(2 / 1000)
        assert value == pytest.approx(0.2 * sound + 0.8 * np.mean(damaged), abs=3.5 * error + 1e-12)


def test_a_size_penalty_shrinks_networks():
    free, taxed = (us.EONS(generations=80, size_penalty=p, random_state=0).fit(X, y).model_ for p in (0, 0.002))
    assert len(taxed.network.weights) < len(free.network.weights) / 2


@pytest.mark.parametrize(
    ("settings", "generations"),
    [({}, 10), ({"fitness": "accuracy"}, 5), ({"warm_up": 2}, 7), ({"warm_up": 2, "aware": None}, 5)],
)
def test_a_warm_up_comes_before_damage_but_not_in_the_papers_method(settings, generations):
    rounds = []
    with progress.watching(lambda title, done, total: rounds.append(done)):
        us.EONS(generations=5, aware="synapse-dead:0.3", random_state=0).set_params(**settings).fit(X, y)
    assert len(rounds) == generations
