"""The results of a scan."""

import io
import json
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.analysis.intervals import Estimate, share_interval
from unscathed.analysis.sample_sizes import faults_for_margin
from unscathed.campaigns.store import tables, written
from unscathed.campaigns.store.folder import unfinished
from unscathed.models.tasks.scale import Scale
from unscathed.support import files, limits
from unscathed.support.errors import InputError

NOT_SCANNED = -1


def critical_columns(run: dict[str, Any]) -> dict[str, str]:
    """The columns of critical.csv, with their types."""
    gained = "int64" if "task" not in run["settings"] or run["notes"]["gain unit"] > 1 else "float64"
    place = {"group": "category", "site": "int64", "position": "str", "variant": "int64"}
    return place | {"value": "float64", "becomes": "float64", "changed": "int64", "gained": gained}


def worst_case_columns(scale: Scale) -> dict[str, str]:
    """The columns of worst_case.csv, with their types."""
    place = {"faults": "int64", "group": "category", "site": "int64", "variant": "int64"}
    return place | dict.fromkeys((scale.column, "random", "low", "high"), "float64")


def clean_note(scale: Scale) -> str:
    """The note of run.json that holds the undamaged score."""
    return "accuracy" if scale.column == "accuracy" else "undamaged score"


def ranks_by_changed(run: dict[str, Any]) -> bool:
    """Whether the worst faults are those that change most answers, and not those that lose most score."""
    return run["notes"].get("ranked by") == "answers changed"


@dataclass(frozen=True, eq=False)
class GroupScan:
    """The single faults of one group. `shape` is the group's, and an axis of the values that a site can take.

    `changed` and `gained` are flat. They cover every fault, or those at the ascending flat positions `faults`.
    `bits` names the last axis for a bit fault.
    """

    shape: tuple[int, ...]
    changed: np.ndarray
    gained: np.ndarray
    faults: np.ndarray | None = None
    bits: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls, shape: tuple[int, ...], parts: list[tuple[np.ndarray, ...]], bits: tuple[int, ...] | None
    ) -> "GroupScan":
        """From parts of (faults, changed, gained), in any order and perhaps overlapping."""
        faults, changed, gained = (
            np.concatenate(each) for each in zip(*parts, (np.empty(0, np.int32),) * 3, strict=True)
        )
        if np.any(faults[1:] <= faults[:-1]):
            faults, first = np.unique(faults, return_index=True)
            changed, gained = changed[first], gained[first]
        return cls(shape, changed, gained, None if len(faults) == prod(shape) else faults, bits)

    def positions(self, places: np.ndarray | None = None) -> np.ndarray:
        places = np.arange(len(self.changed)) if places is None else places
        return places if self.faults is None else self.faults[places]

    def dense(self, values: np.ndarray, blank: int) -> np.ndarray:
        if self.faults is not None:
            limits.check_limit(
                "the size of the full array in bytes", values.itemsize * prod(self.shape), limits.ARRAY_BYTES
            )
            values, known = np.full(prod(self.shape), blank, values.dtype), values
            values[self.faults] = known
        return values.reshape(self.shape)

    def worst(self, count: int, by_changed: bool = False) -> np.ndarray:
        """The places of the `count` faults that lose most score and then change most answers, or the other way."""
        places = np.flatnonzero(self.changed > 0)
        first, second = (-self.changed, self.gained) if by_changed else (self.gained, -self.changed)
        if len(places) > count:
            # Sorting millions of faults would take longer than finding them.
            places = places[first[places] <= np.partition(first[places], count)[count]]
        return places[np.lexsort((second[places], first[places]))[:count]]

    def critical_share(self, which: np.ndarray | slice = slice(None)) -> Estimate:
        """The share of faults that change any prediction: exact, or with an interval where they were sampled."""
        changed = self.changed[which]
        if not len(changed):
            return Estimate(np.nan)
        share = share_interval(int(np.count_nonzero(changed)), len(changed))
        return share if self.faults is not None else Estimate(share, share, share)


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """The effect of single faults.

    Attributes
    ----------
    critical
        The hundred worst faults: where each is, what it does to the value, and its effect.
    graph
        For an event network: its `sources`, `targets`, `inputs` and `outputs`, for drawing it.
    worst_case
        The table of `worst_case`, if that search was asked for.
    """

    groups: dict[str, GroupScan]
    critical: pd.DataFrame
    run: dict[str, Any]
    graph: dict[str, np.ndarray] = field(default_factory=dict)
    worst_case: pd.DataFrame | None = None

    @property
    def samples(self) -> int:
        return int(self.run["notes"]["samples"])

    @cached_property
    def scale(self) -> Scale:
        """What the score is: its `name`, and whether `greater_is_better`."""
        return Scale.of_run(self.run)

    @property
    def clean_score(self) -> float:
        return self.run["notes"][clean_note(self.scale)]

    def score_gained(self, gained: Any) -> Any:
        """Values of `gained` in the score's own units. They are still negative for a worse score."""
        return gained / self.run["notes"].get("gain unit", self.samples)

    @property
    def _planned(self) -> int:
        margin, sizes = self.run["settings"]["margin"], (prod(group.shape) for group in self.groups.values())
        return sum(faults_for_margin(size, margin) if margin else size for size in sizes)

    @property
    def missing(self) -> int:
        """How many of the faults to be scanned these results lack, because they fall to other shards."""
        return self._planned - sum(len(group.changed) for group in self.groups.values())

    @property
    def warnings(self) -> list[str]:
        """What a reader of these results must know first, such as that they are unfinished."""
        found = [unfinished(self.run, self.missing, self._planned, "faults")] if self.missing else []
        return found + self.run["notes"].get("warnings", [])

    @cached_property
    def changed(self) -> dict[str, np.ndarray]:
        """Predictions changed: each group's shape and an axis of fault values. −1 marks a fault not sampled."""
        return {name: group.dense(group.changed, NOT_SCANNED) for name, group in self.groups.items()}

    @cached_property
    def gained(self) -> dict[str, np.ndarray]:
        """Right answers gained or, for a score that counts none, score gained. It is negative for a loss."""
        return {name: group.dense(group.gained, 0) for name, group in self.groups.items()}

    @cached_property
    def score_change(self) -> dict[str, np.ndarray]:
        """The score under each fault less the undamaged one, shaped as `changed`. NaN marks a fault not sampled."""
        sign = self.scale.sign("a scan")
        return {n: np.where(self.changed[n] < 0, np.nan, sign * self.score_gained(g)) for n, g in self.gained.items()}

    @property
    def accuracy_change(self) -> dict[str, np.ndarray]:
        """A classifier's `score_change`."""
        if self.scale.column != "accuracy":
            raise InputError(f"the score of this scan is {self.scale.name}, not accuracy. Use score_change.")
        return self.score_change

    def table(self) -> pd.DataFrame:
        """A row a group: the mean and the greatest share of predictions that a fault changes, and the most score lost.

        `critical` is the share of its faults that change any prediction, from `low` to `high`.
        """
        rows = []
        for name, group in self.groups.items():
            share, count = group.critical_share(), max(1, len(group.changed))
            if self.missing and group.faults is not None:
                # A shard's faults are neighbours, not a random sample, so they give no interval.
                share = Estimate(share)
            rows.append(
                {
                    "group": name,
                    "faults": prod(group.shape),
                    "scanned": len(group.changed),
                    "critical": float(share),
                    "low": share.low,
                    "high": share.high,
                    "mean_changed": group.changed.sum(dtype=np.int64) / count / self.samples,
                    "most_lost": self.score_gained(0 - group.gained.min(initial=0)),
                    "most_changed": group.changed.max(initial=0) / self.samples,
                }
            )
        return pd.DataFrame(rows)

    def by_bit(self) -> pd.DataFrame:
        """For a bit fault: the critical share and the mean share of predictions changed, by group and bit position."""
        rows = []
        for name, group in self.groups.items():
            variants = None if group.faults is None else group.faults % group.shape[-1]
            for place, bit in enumerate(group.bits or ()):
                own = slice(place, None, group.shape[-1]) if variants is None else variants == place
                share, changed = group.critical_share(own), group.changed[own]
                mean = changed.mean() / self.samples if len(changed) else np.nan
                rows.append((name, bit, float(share), share.low, share.high, mean))
        return pd.DataFrame(rows, columns=["group", "bit", "critical", "low", "high", "mean_changed"])

    def write(self, folder: Path) -> None:
        """scan.npz comes last: its presence marks the scan as finished."""
        written.write(folder, "summary.csv", tables.to_csv(self.table()))
        written.write(folder, "critical.csv", tables.to_csv(self.critical))
        if self.worst_case is not None:
            written.write(folder, "worst_case.csv", tables.to_csv(self.worst_case))
        arrays: dict[str, Any] = {f"graph/{name}": values for name, values in self.graph.items()}
        arrays["groups"] = json.dumps({name: [group.shape, group.bits] for name, group in self.groups.items()})
        for name, group in self.groups.items():
            shape = group.shape if group.faults is None else -1
            arrays |= {
                f"changed/{name}": group.changed.reshape(shape),
                f"gained/{name}": group.gained.reshape(shape),
            }
            arrays |= {} if group.faults is None else {f"faults/{name}": group.faults}
        np.savez_compressed(content := io.BytesIO(), **arrays)
        written.write(folder, "scan.npz", content.getvalue())

    def __repr__(self) -> str:
        return "\n".join([f"Scan on {self.samples:,} samples", *self.warnings, self.table().to_string(index=False)])


def most_critical(parts: list[pd.DataFrame], run: dict[str, Any]) -> pd.DataFrame:
    table = pd.concat(parts).drop_duplicates(["group", "site", "variant"])
    order = [*(("changed", "gained") if ranks_by_changed(run) else ("gained", "changed")), "group", "site"]
    return table.sort_values(order, ascending=[name != "changed" for name in order]).head(100).reset_index(drop=True)


def read_scan(folders: list[Path], run: dict[str, Any]) -> Scan:
    parts: dict[str, list[tuple[np.ndarray, ...]]] = {}
    critical, worst = [], None
    for folder in folders:
        if not (folder / "scan.npz").exists():
            raise InputError(f"the scan in {folder} is not finished. Run its command again.")
        files.check_unpacked_size(folder / "scan.npz", limits.ARRAY_BYTES)
        with np.load(folder / "scan.npz", allow_pickle=False) as arrays:
            layout = json.loads(arrays["groups"].item())
            graph = {name.removeprefix("graph/"): arrays[name] for name in arrays if name.startswith("graph/")}
            for name in layout:
                changed, gained = arrays[f"changed/{name}"].ravel(), arrays[f"gained/{name}"].ravel()
                parts.setdefault(name, []).append(
                    (arrays.get(f"faults/{name}", np.arange(len(changed))), changed, gained)
                )
        critical.append(
            tables.parse((folder / "critical.csv").read_bytes(), critical_columns(run), folder).astype({"group": str})
        )
        if (path := folder / "worst_case.csv").exists():
            worst = tables.parse(path.read_bytes(), worst_case_columns(Scale.of_run(run)), path).astype({"group": str})
    groups = {
        name: GroupScan.of(tuple(shape), parts[name], bits and tuple(bits)) for name, (shape, bits) in layout.items()
    }
    return Scan(groups, most_critical(critical, run), run, graph, worst)
