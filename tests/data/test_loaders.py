import os
import subprocess
import sys
from collections import UserDict

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as td
from torch.utils.data import DataLoader

import unscathed as us
from unscathed.data import arrays
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.data.sources import as_source

X, Y = torch.arange(120.0).reshape(30, 4), torch.arange(30)
PAIRS = td.TensorDataset(X, Y)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(arrays, "MEMORY_BYTES", 200)
    monkeypatch.setattr(arrays, "BATCH_BYTES", 100)


def padding(lengths, batch_first, size=8, targets=True, **options):
    def collate(items):
        inputs = pad_sequence([x for x, _ in items], batch_first)
        return (inputs, torch.tensor([y for _, y in items])) if targets else inputs

    items = [(torch.ones(length, 3), number) for number, length in enumerate(lengths)]
    return DataLoader(items, collate_fn=collate, **(options or {"batch_size": size}))


class Items(td.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Indexed:
    """A dataset that does not derive from torch's, as Tonic's do not."""

    def __init__(self, get):
        self.get = get

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return self.get(index)


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def refilled():
    inputs = np.empty((5, 4), np.float32)
    for start in range(0, 30, 5):
        inputs[:] = X[start : start + 5].numpy()
        yield inputs, Y[start : start + 5]


FORMS = {
    "workers": lambda: DataLoader(PAIRS, 4, shuffle=True, num_workers=1),
    "workers that would each repeat all": lambda: DataLoader(Items(PAIRS), 4, num_workers=2, drop_last=True),
    "no batching": lambda: DataLoader(PAIRS, batch_size=None, shuffle=True),
    "batches by the sampler": lambda: DataLoader(PAIRS, None, sampler=td.BatchSampler(td.RandomSampler(X), 4, True)),
    "ready batches": lambda: DataLoader(list(DataLoader(PAIRS, 4)), batch_size=None, shuffle=True),
    "a repeat": lambda: DataLoader(PAIRS, 4, sampler=[*range(30), 0, 1]),
    "a subclass's own pass": lambda: Doubling(td.TensorDataset(X / 2, Y), 4),
    "dicts": lambda: DataLoader([{"image": x, "label": y} for x, y in PAIRS], 4),
    "a column of targets": lambda: DataLoader(td.TensorDataset(X, Y[:, None]), 4),
    "a list of samples": lambda: [(x.numpy(), int(y)) for x, y in PAIRS],
    "no torch class": lambda: Indexed(lambda index: (X[index].tolist(), index)),
    "a generator that reuses its memory": refilled,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_samples_in_any_form(form):
    for source in (as_source(FORMS[form]()), as_dataset(FORMS[form]())):
        assert isinstance(source, Dataset)
        assert source.X.tolist() == X.tolist() and source.y.tolist() == Y.tolist()


def test_a_sampler_chooses_the_samples_and_torchs_generator_is_left_alone():
    before = torch.get_rng_state()
    source = as_source(DataLoader(PAIRS, 2, sampler=td.SubsetRandomSampler(np.array([20, 3, 11])), drop_last=True))
    assert source.y.tolist() == [3, 11, 20] and torch.equal(before, torch.get_rng_state())
    assert "3 of the dataset's 30" in source.describe() and "drop_last" in source.describe()


def test_batches_of_unlike_length_are_kept_as_they_are():
    shapes = [batch.inputs.shape for batch in as_source(padding(range(1, 21), True)).batches()]
    assert shapes == [(8, 8, 3), (8, 16, 3), (4, 20, 3)]
    buckets = as_source(padding([2, 9, 3, 8], True, batch_sampler=[[3, 1], [0, 2]]))
    assert [(b.inputs.shape[1], b.targets.tolist()) for b in buckets.batches()] == [(3, [0, 2]), (9, [1, 3])]


def test_a_datasets_samples_are_never_padded():
    source = as_source(Items([(torch.ones(length, 3), 0) for length in (2, 2, 5, 2)]))
    assert [batch.inputs.shape for batch in source.batches()] == [(2, 2, 3), (1, 5, 3), (1, 2, 3)]


def test_a_collate_function_may_drop_samples():
    loader = DataLoader(PAIRS, 6, collate_fn=lambda items: td.default_collate([i for i in items if i[1] % 3]))
    assert as_source(loader).y.tolist() == [n for n in range(30) if n % 3]


def test_a_tokenizers_mapping_becomes_a_dict_and_text_labels_stay():
    (batch,) = as_source(UserDict(input_ids=[[1, 2], [3, 0]], attention_mask=X[:2, :2]), ["no", "yes"]).batches()
    assert type(batch.inputs) is dict and batch.inputs["input_ids"].tolist() == [[1, 2], [3, 0]]
    assert as_source(DataLoader([(X[0], "no"), (X[1], "yes")], 2)).y.tolist() == batch.targets.tolist()


def test_lists_of_rows_are_still_rows():
    for rows in (X.tolist(), list(X), tuple(X), tuple(map(tuple, X.tolist())), [[x[:2], x[2:]] for x in X.numpy()]):
        assert as_source(rows, Y).X.reshape(30, 4).tolist() == X.tolist()


@pytest.mark.parametrize("targets", [True, False])
@pytest.mark.parametrize("lengths", [[10] * 32, [10] * 30, [8] * 32, [8] * 8, range(1, 33)])
def test_time_first_is_refused(lengths, targets):
    assert len(as_source(padding(lengths, True, targets=targets))) == len(lengths)
    with pytest.raises(us.InputError, match="time first"):
        as_source(padding(lengths, False, targets=targets))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([DataLoader(td.TensorDataset(X, Y, Y), 4)], "3 items"),
        ([td.TensorDataset(X, Y, Y)], "3 items"),
        ([list(padding([10] * 16, False))], "time first"),
        ([DataLoader(td.TensorDataset(Y, X), 4)], "inputs first"),
        ([(X, X[:20])], r"input 2 has shape \(20, 4\)"),
        ([{"a": X}, Y[:20]], "each of 20 samples"),
        ([{"a": X, "label": Y, "y": Y}], "label, y"),
        ([{"ids": [[1, 2], [3]]}], '"ids" holds lists of unlike lengths'),
        ([DataLoader([{"x": X[0], "path": "a.png", "label": 1}], 1)], '"path" is text'),
        ([DataLoader([{"ids": [1, 2], "label": 1}] * 4, 2)], "list of 2 arrays"),
        ([Indexed(lambda _: (np.zeros(3, [("t", int)]), 0))], "records"),
        ([Indexed(lambda _: (X[0], {"boxes": X}))], "the target is of type dict"),
        ([Indexed(lambda _: (Image.new("L", (2, 2)), 0))], "the input is of type Image"),
        ([DataLoader(PAIRS, 4, sampler=td.WeightedRandomSampler(torch.ones(30), 30))], "with replacement"),
        ([DataLoader(PAIRS, 4, sampler=td.RandomSampler(PAIRS, num_samples=15))], "other samples on each pass"),
        ([DataLoader(X, 4, shuffle=True), Y], "order of y"),
        ([DataLoader(X, 4), Y[:29]], "30 samples but y has 29"),
        ([DataLoader(PAIRS, 4), Y], "targets of its own"),
        ([[(X, X), (X, X)]], "a row, a sample or a batch"),
        ([[(X[:n], Y[:n]) for n in (5, 9, 7)]], "one sequence or one batch"),
        ([[(torch.ones(3, 8, 8), torch.ones(8, 8))]], "If each item is one sample"),
        ([iter([])], "only once"),
        (["iris"], "load_data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_is_refused(arguments, message):
    with pytest.raises(us.InputError, match=message):
        as_source(*arguments)


def noisy():
    generator = np.random.default_rng(0)
    return Indexed(lambda index: (X[index].numpy() + generator.random() * (index >= 20), index))


def test_random_augmentation_is_drawn_once_if_the_data_fits():
    source = as_source(DataLoader(noisy(), 4))
    assert next(source.batches()).inputs.tolist() == next(source.batches()).inputs.tolist() != X.tolist()


def test_a_stream_that_changes_is_refused(little_memory):
    with pytest.raises(us.InputError, match=r"starts at sample 20.*augmentation"):
        list(as_source(DataLoader(noisy(), 4)).batches())
    with pytest.raises(us.InputError, match="starts at sample 0"):
        list(as_source(Items(iter(PAIRS))).batches())
    with pytest.raises(us.InputError, match="generator, which can be read only once"):
        as_source(refilled())


@pytest.mark.parametrize("view", [np.s_[:], np.s_[3:], np.s_[::-2, 1:]])
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_view_of_a_memmap(tmp_path, little_memory, monkeypatch, mode, view):
    monkeypatch.setattr(arrays, "MEMORY_BYTES", 100)
    np.save(tmp_path / "X.npy", X.numpy())
    mapped = np.load(tmp_path / "X.npy", mmap_mode=mode)
    if mode != "r":
        mapped[11] = -1
    source = as_source(mapped[view])
    assert source.streams and np.concatenate([b.inputs for b in source.batches()]).tolist() == mapped[view].tolist()


def test_a_memmap_travels_as_its_path_and_must_not_change(tmp_path, little_memory):
    np.save(tmp_path / "X.npy", np.ones((50, 1000)))
    source = as_source(np.load(tmp_path / "X.npy", mmap_mode="r"))
    assert len(cloudpickle.dumps(source)) < 4000
    os.utime(tmp_path / "X.npy", (0, 0))
    with pytest.raises(us.InputError, match="has changed"):
        next(source.batches())


LARGE = """
import re, sys
import numpy as np
from unscathed.data import arrays
from unscathed.data.sources import as_source

class Made:
    def __iter__(self):
        return ((np.full((16, 2**14), n, np.float32), np.arange(16)) for n in range(256))

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

arrays.MEMORY_BYTES, arrays.BATCH_BYTES = 2**24, 2**21
with open(sys.argv[1], "wb") as file:
    for inputs, _ in Made():
        inputs.tofile(file)
before = peak()
mapped = np.memmap(sys.argv[1], np.float32, "r", shape=(4096, 2**14))
sources = as_source(Made()), as_source(mapped, np.tile(np.arange(16), 256))
assert len({source.take(np.arange(0, 4096, step)).fingerprint for source in sources for step in (1, 2, 100)}) == 3
assert "torch" not in sys.modules
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_256_mb_stream_in_a_quarter_of_that_and_without_torch(tmp_path):
    run = subprocess.run([sys.executable, "-c", LARGE, tmp_path / "X"], capture_output=True, text=True)
    (tmp_path / "X").unlink()
    assert run.returncode == 0, run.stderr
    assert float(run.stdout) < 64
