"""A torch DataLoader, read so that every pass gives all its samples in the same order."""

import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from unscathed.data.arrays import Samples, parts
from unscathed.data.loaders.forms import from_batch, from_either, split_targets, time_first_error
from unscathed.support.errors import InputError

_KEPT_LAST = "kept the last batch, in spite of drop_last"


@dataclass(frozen=True)
class _Counting:
    """A collate function that also says how many samples it was given."""

    collate: Any

    def __call__(self, items: list[Any]) -> tuple[int, Any]:
        return len(items), self.collate(items)


class OrderedLoader:
    """The batches of a DataLoader, made by its own dataset and collate function, without shuffling or dropping.

    Attributes
    ----------
    length
        The number of samples, where the sampler tells.
    reordered
        Whether the loader itself gives them in another order.
    """

    def __init__(self, loader: DataLoader):
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.batch_size, self.batched = loader.batch_size, loader.batch_sampler is not None
        self.notes: list[str] = []
        self.length: int | None = None
        self.reordered = False
        self._indices: list[Any] | None = None
        self._workers: dict[str, Any] = {}
        self._process = os.getpid()
        # Workers share out an IterableDataset in an order of their own, or else each repeats all of it.
        if not isinstance(self.dataset, IterableDataset):
            names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
            self._workers = {name: getattr(loader, name) for name in names}
            with torch.random.fork_rng(devices=[]):
                self._indices = self._plan(loader.batch_sampler if self.batched else loader.sampler)
        if self.reordered:
            self.notes.append("read in the dataset's order, not the sampler's")
        if self._indices is None and loader.drop_last:
            self.notes.append(_KEPT_LAST)

    def _plan(self, sampler: Any) -> list[Any]:
        """The indices of each batch or, for a sampler that makes no batches, each index."""
        usual = type(sampler) is BatchSampler
        inner = sampler.sampler if usual else sampler
        first, second = self._draw(inner), self._draw(inner)
        grouped = bool(first) and isinstance(first[0], list)
        drawn, again = ([index for each in draw for index in each] if grouped else draw for draw in (first, second))
        if getattr(inner, "replacement", False) or set(drawn) != set(again):
            raise InputError(
                f"the loader's {type(inner).__name__} draws other samples on each pass, or draws with replacement. "
                "Every trial must see the same samples: use a loader without it, on a Subset if need be."
            )
        indices = sorted(set(drawn))
        self.reordered = drawn != indices or again != indices
        self.length = len(indices) if usual or grouped else None
        if len(indices) < len(drawn):
            self.notes.append(f"left out {len(drawn) - len(indices):,} repeats of a sample")
        if hasattr(self.dataset, "__len__") and len(indices) < len(self.dataset):
            self.notes.append(f"the sampler takes {len(indices):,} of the dataset's {len(self.dataset):,} samples")
        if usual and sampler.drop_last and len(drawn) % sampler.batch_size:
            self.notes.append(_KEPT_LAST)
        if not usual and not grouped:
            return indices
        if grouped and len(indices) == len(drawn) and sorted(map(sorted, first)) == sorted(map(sorted, second)):
            # Fixed groups, such as sequences of like length, decide how far each sample is padded.
            return sorted(map(sorted, first))
        size = sampler.batch_size if usual else max(map(len, first))
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _draw(self, sampler: Iterable[Any]) -> list[Any]:
        most = 100 * len(self.dataset) + 100 if hasattr(self.dataset, "__len__") else 10**8
        drawn = [each.tolist() if hasattr(each, "tolist") else each for each in islice(sampler, most)]
        if len(drawn) == most:
            raise InputError(f"the loader's {type(sampler).__name__} does not end. Use a loader without it.")
        return [
            [int(i) if hasattr(i, "item") else i for i in each] if isinstance(each, list) else each for each in drawn
        ]

    def __iter__(self) -> Iterator[Samples]:
        # A process that runs trials starts no workers of its own. The generator spares torch's global one.
        options = {**(self._workers if os.getpid() == self._process else {}), "generator": torch.Generator()}
        if not self.batched:
            yield from from_either(
                DataLoader(self.dataset, None, sampler=self._indices, collate_fn=self.collate, **options)
            )
            return
        options |= {"batch_size": self.batch_size} if self._indices is None else {"batch_sampler": self._indices}
        for number, (size, batch) in enumerate(DataLoader(self.dataset, collate_fn=_Counting(self.collate), **options)):
            samples = from_batch(batch, size)
            if number == 0 and any(part.shape[1:2] == (size,) for part in parts(samples)):
                self._check_axes(size + 1)
            yield samples

    def _check_axes(self, size: int) -> None:
        """Where two axes are as long as the batch, a batch of another size shows which one holds the samples."""
        item = next(iter(self.dataset)) if self._indices is None else self.dataset[self._indices[0][0]]
        try:
            samples = split_targets(self.collate([deepcopy(item) for _ in range(size)]))
        except Exception as error:
            raise InputError(
                f"two axes of a batch are {size - 1} long, so it is unclear whether time or the samples come first, "
                f"and the collate function fails on {size} samples ({error}). Use another batch size."
            ) from error
        if any(part.shape[:1] != (size,) and part.shape[1:2] == (size,) for part in parts(samples)):
            raise time_first_error(samples)
