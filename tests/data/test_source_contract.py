"""What every data source promises, checked against the arrays that each was made from."""

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import unscathed as us
from unscathed.data import arrays
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.data.source import Batch, Source
from unscathed.data.sources import as_source
from unscathed.data.speech.frames import Frames
from unscathed.support.identity import digest

N = 41
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((N, 6)).astype(np.float32), np.arange(N) * 3 // N
MASK, MAPS = RNG.integers(2, size=(N, 6)), RNG.integers(4, size=(N, 3, 2))
PIXELS = RNG.integers(256, size=(N, 1, 2, 3), dtype=np.uint8)
SEQUENCES = [RNG.standard_normal((2 + n // 4, 3)).astype(np.float32) for n in range(N)]
TAGS = [np.arange(len(each)) % 3 for each in SEQUENCES]


class Outside(Source):
    """A user's own source, with nothing but what the contract asks for."""

    def __init__(self, size=7):
        self.size = size

    def __len__(self):
        return N

    def batches(self):
        for start in range(0, N, self.size):
            stop = min(N, start + self.size)
            yield Batch(X[start:stop], Y[start:stop], start, stop)


class Samples(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def mapped(folder, array, name="X.npy"):
    np.save(folder / name, array)
    return np.load(folder / name, mmap_mode="r")


def pictures(folder):
    for number, (pixels, label) in enumerate(zip(PIXELS, Y, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels[0]).save(folder / str(label) / f"{number:02}.png")
    return us.load_data(folder)


def speech():
    return Dataset(Frames(X, np.repeat(np.arange(N), 2).reshape(N, 2), np.arange(N)), Y)


def pairs(*columns):
    return list(zip(*columns, strict=True))


# How to make each source in a folder; the inputs of each sample; the target of each.
SOURCES = {
    "array": (lambda _: as_source(X, Y), X, Y),
    "array without targets": (lambda _: as_source(X), X, None),
    "table": (lambda _: as_source(pd.DataFrame(X), Y), X, Y),
    "speech": (lambda _: speech(), np.tile(X, 11), Y),
    "tuple": (lambda _: as_source((torch.tensor(X), MASK), Y), pairs(X, MASK), Y),
    "dict": (
        lambda _: as_source({"a": X, "b": MASK, "labels": Y}),
        [{"a": a, "b": b} for a, b in pairs(X, MASK)],
        Y,
    ),
    "memmap": (lambda folder: as_source(mapped(folder, X), Y), X, Y),
    "memmap of maps": (lambda folder: as_source(mapped(folder, X), mapped(folder, MAPS, "y.npy")), X, MAPS),
    "images": (pictures, PIXELS / np.float32(255), Y),
    "torch dataset": (lambda _: as_source(TensorDataset(torch.tensor(X), torch.tensor(Y))), X, Y),
    "iterable dataset": (lambda _: as_source(Samples()), X, Y),
    "shuffling loader": (lambda _: as_source(DataLoader(pairs(X, Y), 8, shuffle=True, drop_last=True)), X, Y),
    "loader of maps": (lambda _: as_source(DataLoader(pairs(X, MAPS), 5)), X, MAPS),
    "loader of tuples": (lambda _: as_source(DataLoader(pairs(pairs(X, MASK), Y), 5)), pairs(X, MASK), Y),
    "loader and y": (lambda _: as_source(DataLoader(X, 5), Y), X, Y),
    "list of batches": (lambda _: as_source([(X[n : n + 9], Y[n : n + 9]) for n in range(0, N, 9)]), X, Y),
    "unlike lengths": (lambda _: as_source(DataLoader(pairs(SEQUENCES, Y), 4)), SEQUENCES, Y),
    "unlike targets": (lambda _: as_source(DataLoader(pairs(SEQUENCES, TAGS), 4)), SEQUENCES, TAGS),
    "outside": (lambda _: as_source(Outside()), X, Y),
    "outside with other targets": (lambda _: as_source(Outside(), MAPS), X, MAPS),
}


@pytest.fixture(params=[False, True], ids=["in memory", "streaming"])
def streaming(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(arrays, "MEMORY_BYTES", 500)
        monkeypatch.setattr(arrays, "BATCH_BYTES", 300)
    return request.param


@pytest.fixture(params=SOURCES)
def case(request, streaming, tmp_path):
    make, inputs, targets = SOURCES[request.param]
    return make(tmp_path), inputs, targets


def samples(source):
    """Each sample's inputs and target, from batches that must be numbered in order."""
    inputs, targets = [], []
    for batch in source.batches():
        assert batch.start == len(inputs) < batch.stop
        if isinstance(batch.inputs, dict):
            inputs += [dict(zip(batch.inputs, row, strict=True)) for row in pairs(*batch.inputs.values())]
        else:
            assert isinstance(batch.inputs, tuple | np.ndarray | pd.DataFrame | Frames)
            inputs += pairs(*batch.inputs) if isinstance(batch.inputs, tuple) else list(np.asarray(batch.inputs))
        targets += [] if batch.targets is None else list(batch.targets)
        assert batch.stop == len(inputs)
    assert len(inputs) == len(source)
    return inputs, targets


def check(source, inputs, targets, rows):
    expected = [inputs[row] for row in rows], [] if targets is None else [targets[row] for row in rows]
    np.testing.assert_equal(samples(source), expected)
    assert source.has_targets == (targets is not None)
    if targets is Y or source.y is not None:
        np.testing.assert_array_equal(source.y, expected[1])


def test_every_pass_gives_the_samples_in_order(case, streaming):
    assert case[0].streams == streaming
    for _ in range(2):
        check(*case, range(N))


@pytest.mark.parametrize("rows", [[40, 3, 4, 17], list(range(1, N))[::-1], [5]], ids=["few", "many", "one"])
def test_taking_rows(case, rows):
    source, inputs, targets = case
    chosen = source.take(np.array(rows))
    if source.streams and np.array_equal(arrays.parts(samples(chosen)[0][0])[0], arrays.parts(inputs[min(rows)])[0]):
        rows = sorted(rows)
    check(chosen, inputs, targets, rows)
    check(chosen.take(np.array([len(rows) - 1])), inputs, targets, rows[-1:])
    assert chosen.fingerprint != source.fingerprint == source.take(np.arange(N)).fingerprint


def test_another_process_gets_the_same_source(case):
    source, inputs, targets = case
    check(cloudpickle.loads(cloudpickle.dumps(source)), inputs, targets, range(N))


def test_the_split_parts_the_samples(case):
    training, test = case[0].split(1)
    assert sorted([*training, *test]) == list(range(N)) and len(test) == 14


def test_a_source_is_taken_as_it_is_and_describes_itself(case):
    source, _, targets = case
    assert as_source(source) is source
    assert f": {N} " in source.describe() and ("3 classes" in source.describe()) == (targets is Y)


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "speech"])
def test_the_fingerprint_depends_on_the_samples_alone(name, tmp_path, monkeypatch):
    make, inputs, targets = SOURCES[name]
    held = make(tmp_path).fingerprint
    if isinstance(inputs, np.ndarray):
        # Model files and result folders hold this value.
        rows = inputs.astype(np.float64) if inputs.ndim == 2 else inputs
        assert held == digest(rows, [str(label) for label in Y] if targets is Y else targets)
    monkeypatch.setattr(arrays, "MEMORY_BYTES", 500)
    monkeypatch.setattr(arrays, "BATCH_BYTES", 100)
    assert make(tmp_path).fingerprint == held


def test_fingerprints_tell_apart_what_a_model_would():
    other = MASK.copy()
    other[-1, -1] += 1
    forms = [(X, MASK), (MASK, X), (X, other), {"a": X, "b": MASK}, {"b": X, "a": MASK}, {"a": X}, X]
    assert len({as_source(form, y).fingerprint for form in forms for y in (None, Y, Y[::-1])}) == 3 * len(forms)


def test_a_table_with_text_keeps_its_fingerprint(streaming):
    words = [None, *"ab" * 20]
    table = pd.DataFrame({"word": pd.Categorical(words), "x": X[:, 0]})
    expected = digest(X[:, :1].astype(np.float64), ["", *words[1:]], None)
    assert as_source(table).fingerprint == expected


def test_a_stream_is_cut_by_size_whatever_the_loaders_batches(monkeypatch):
    monkeypatch.setattr(arrays, "MEMORY_BYTES", 500)
    monkeypatch.setattr(arrays, "BATCH_BYTES", 10 * (6 * 4 + 8))
    for size in (1, 7, 32):
        assert [batch.stop for batch in as_source(DataLoader(pairs(X, Y), size)).batches()] == [10, 20, 30, 40, 41]


def test_samples_without_a_label_can_be_left_out(streaming):
    labels = np.where(np.arange(N) % 10, Y, np.nan)
    for source in (as_source(X, labels), as_source(DataLoader(pairs(X, labels), 4))):
        check(source.labelled(), X, Y, [row for row in range(N) if row % 10])
        assert "left out 5 rows" in source.labelled().describe()


def test_trainers_take_a_source_of_one_array():
    np.testing.assert_array_equal(as_dataset(Outside()).X, X)
    for name, message in (("tuple", "several inputs"), ("unlike lengths", "differ in shape")):
        with pytest.raises(us.InputError, match=message):
            as_dataset(SOURCES[name][0](None))


def refilled():
    row = X[:1].copy()
    for at in range(N):
        row[:] = X[at]
        yield Batch(row, None, at, at + 1)


def shuffled():
    order = RNG.permutation(N)
    return [Batch(X[order], Y[order], 0, N)]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda: [Batch(X[:9], Y[:9], 0, 9)], "length 41, and a pass over its batches gives 9"),
        (lambda: [Batch(X[:9], Y[:9], 0, 9), Batch(X[9:], Y[9:], 0, 32)], "Number the samples in order"),
        (lambda: [Batch(X, Y[:9], 0, N)], r"\[41, 9\] rows"),
        (lambda: [Batch(X[:9], Y[:9], 0, 9), Batch(X[9:], None, 9, N)], "not built alike"),
        (lambda: [(X, Y)], "must give Batch"),
        (lambda: [Batch([X, MASK], Y, 0, N)], "must give Batch"),
        (refilled, "fills the same arrays again"),
        (shuffled, "other data when it was read again"),
    ],
)
def test_a_source_that_breaks_the_contract_is_refused(batches, message):
    source = Outside()
    source.batches = lambda: iter(batches())
    with pytest.raises(us.InputError, match=message):
        as_source(source)
