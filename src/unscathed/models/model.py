"""A model: raw rows in, labels out."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.dataset import as_dataset, blocks
from unscathed.data.labels import UNKNOWN, match_labels
from unscathed.data.outliers import Limit, held_within
from unscathed.data.seen.records import SeenRows
from unscathed.data.sources import as_source
from unscathed.data.tables.reading import Expected
from unscathed.engines.network import Network
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.faults.upsets import flips
from unscathed.hardware.hardware import DIRECT, Hardware
from unscathed.hardware.protection import Protection
from unscathed.models.batches import PreparedBatches
from unscathed.models.decoders import NO_ANSWER, Decoder, Readout, Votes, threshold_for, yes_or_no
from unscathed.models.encoders import Columns, Encoder
from unscathed.support.errors import InputError, check_count


@dataclass(frozen=True, eq=False)
class Origin:
    """The data that a model was made from, and the rows of it that were held out."""

    data: str
    fingerprint: str
    held_out: np.ndarray
    split_seed: int = 0
    target: str | None = None
    header: tuple[str, ...] = ()


# A model read from a file can hold anything.
_PARTS: dict[str, Any] = {
    "method": str,
    "classes": tuple | None,
    "columns": Columns | None,
    "encoder": Encoder | None,
    "decoder": Decoder,
    "fold": dict,
    "origin": Origin | None,
    "hardware": Hardware,
    "seen": tuple,
    "limits": tuple,
}


@dataclass(frozen=True, eq=False)
class Model:
    """Input preparation, a network, a decoder and class names.

    Attributes
    ----------
    classes
        The label of each class; None where the labels are the outputs' numbers.
    fold
        Classes that are scored as another class, or not at all where that is None.
    hardware
        How a chip holds the network's values: each once and as it is, or with protection.
    seen
        The rows that it learned from or was tuned on, a record for each data set.
    limits
        (feature, lowest, highest) for each feature that had wild values in training, and is held to that range.
    assumptions
        A sentence for each thing that its file left open, and how that was settled. Every result repeats them.
    """

    network: Network
    method: str = "model"
    classes: tuple[Any, ...] | None = None
    columns: Columns | None = None
    encoder: Encoder | None = None
    decoder: Decoder = field(default_factory=Votes)
    fold: dict[str, str | None] = field(default_factory=dict)
    origin: Origin | None = None
    hardware: Hardware = DIRECT
    seen: tuple[SeenRows, ...] = ()
    limits: tuple[Limit, ...] = ()
    assumptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, kind in _PARTS.items():
            if not isinstance(part := getattr(self, name), kind):
                raise InputError(f"a model's {name} cannot be of type {type(part).__name__}.")
        if not all(np.isscalar(label) for label in self.classes or ()):
            raise InputError("a model's classes must be numbers or text.")
        if not all(isinstance(record, SeenRows) for record in self.seen):
            raise InputError("a model's seen must hold records of rows.")
        if not all(isinstance(words, str) for words in self.assumptions):
            raise InputError("a model's assumptions must be text.")
        for feature, _, _ in self.limits:
            check_count("a limited feature", feature, 0, (self.encoder.features if self.encoder else 0) - 1)
        inputs, outputs = self.network.input_width, self.network.output_width
        if self.encoder and inputs not in (None, self.encoder.width):
            raise InputError(f"the encoder gives {self.encoder.width} inputs, but the network takes {inputs}.")
        one_logit = outputs == 1 and len(self.classes or ()) == 2
        if (
            self.classes is not None
            and not one_logit
            and outputs not in (None, self.decoder.outputs_for(len(self.classes)))
        ):
            raise InputError(f"the network's {outputs} outputs do not fit {len(self.classes)} classes.")
        # Listing a module's sites without data takes a run of its layers.
        if self.hardware is not DIRECT and not self.network.guesses_sites:
            self.hardware.check(self.network.sites)

    @property
    def protection(self) -> Protection | None:
        """The redundant storage that `protect` has chosen, if any."""
        return self.hardware if isinstance(self.hardware, Protection) else None

    def outputs(self, X: Any, *, damage: Damage | None = None, device: str = "cpu") -> Any:
        """The network's raw outputs, shape (samples, ...), on a chip with `damage` if given.

        `X` is any data that a sweep takes. Where its batches give outputs of unlike length, the result is a list
        with an array for each sample.
        """
        batches = PreparedBatches(self.network, self.encode, as_source(X), device)
        if damage is None:
            parts = [each.undamaged() for each in batches]
            batches.check_undamaged()
        else:
            self.check_damage(damage, batches)
            damages = [self.logical(damage)]
            parts = [each.outputs(*batches.met_by(damages, each.batch.start, each.batch.stop)) for each in batches]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts) if len({p.shape[1:] for p in parts}) == 1 else [row for p in parts for row in p]

    def flips(self, X: Any, damage: Damage) -> pd.DataFrame:
        """The bits that a transient `damage` flips in the inferences on `X`.

        Returns
        -------
        A row a flip: the `sample`, counted from 0, the `group`, the flat position of the `site` in it, and the `bit`.
        Where an inference computes a group several times, the sites of each time follow those of the one before.
        """
        batches = PreparedBatches(self.network, self.encode, data := as_source(X), "cpu")
        self.check_damage(damage, batches)
        found = [
            (sample, edit.group, site, bit)
            for edit in damage.edits
            if edit.operation == "flip"
            for sample, site, mask in zip(*flips(edit, batches.sites[edit.group], np.arange(len(data))), strict=True)
            for bit in edit.operand.bits
            if int(mask) >> bit & 1
        ]
        return pd.DataFrame(sorted(found), columns=["sample", "group", "site", "bit"])

    def check_damage(self, damage: Damage, batches: PreparedBatches) -> None:
        """Refuse a physical damage that does not fit this model's sites on some data."""
        spares = {group.name for group in self.physical(self.network.sites) if group.name not in self.network.sites}
        own = Damage(tuple(edit for edit in damage.edits if edit.group not in spares))
        damage.check(self.physical(batches.sites_for([own])))

    def predict(self, X: Any, *, damage: Damage | None = None, device: str = "cpu") -> np.ndarray:
        """The label of each row of `X`, on a chip with `damage` if given.

        A row whose output is NaN or infinite gets None.
        """
        outputs = self.outputs(X, damage=damage, device=device)
        shape = np.shape(outputs[0])
        if len(shape) == 1 and (shape[0] > 1 or isinstance(self.decoder, Readout)):
            codes = self.decode(outputs)
        elif shape == (1,) and len(self.classes or ()) == 2:
            sound = outputs if damage is None else self.outputs(X, device=device)
            codes = yes_or_no(outputs[:, 0], threshold_for(np.nanmin(sound), np.nanmax(sound), len(sound)))
        else:
            raise InputError(
                f"a sample's outputs have shape {shape}, so they give no single label. model.outputs(X) gives them "
                "as they are. If one output decides between two classes, name both in classes=."
            )
        labels = np.array(self.labels)[codes] if self.classes is not None else codes
        if np.any(codes == NO_ANSWER):
            labels = labels.astype(object)
            labels[codes == NO_ANSWER] = None
        return labels

    def encode(self, X: Any) -> Any:
        """Raw rows as the network's inputs."""
        if isinstance(X, tuple | dict) and not (self.encoder or self.columns):
            return X
        rows = self.numbers(X)
        if self.encoder is None:
            return rows
        if prod(rows.shape[1:]) != self.encoder.features:
            raise InputError(
                f"the model takes {self.encoder.features} features, but the data has {prod(rows.shape[1:])}."
            )
        check_finite(rows)
        return self.encoder(held_within(rows, self.limits))

    def numbers(self, X: Any) -> Any:
        """Raw rows as numbers, with text one-hot encoded and gaps filled."""
        rows = as_dataset(X).X
        if self.columns:
            return self.columns(rows)
        if not isinstance(rows, pd.DataFrame):
            return rows
        if words := list(rows.select_dtypes(exclude=["number", "bool"])):
            raise InputError(f'the model takes numbers only, but column "{words[0]}" holds text.')
        check_finite(rows := rows.to_numpy(np.float64, na_value=np.nan))
        return rows

    def prepare(self, X: Any, device: str = "cpu") -> Any:
        return self.network.prepare(self.encode(X), device=device)

    @cached_property
    def labels(self) -> list[Any]:
        """What each class is called once folded."""
        return [self.fold.get(label) or label for label in self.classes or ()]

    @cached_property
    def folding(self) -> np.ndarray | None:
        """For each class, the first class with the same folded label; None without a fold."""
        return np.array([self.labels.index(label) for label in self.labels]) if self.fold else None

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """The class of each output vector (the last axis), or NO_ANSWER where it is not finite."""
        codes = self.decoder(outputs).argmax(axis=-1)
        if self.folding is not None:
            codes = self.folding[codes]
        if outputs.dtype.kind == "f" and not (finite := np.isfinite(outputs)).all():
            codes[~finite.all(axis=-1)] = NO_ANSWER
        return codes

    def owners(self, outputs: int) -> np.ndarray | None:
        """The class of each of so many outputs, if the answer is simply the class of the highest."""
        if self.decoder != Votes(1):
            return None
        return np.arange(outputs) if self.folding is None else self.folding

    def is_unscored(self, y: np.ndarray) -> np.ndarray:
        """A mask of the labels that the fold leaves out."""
        return pd.Index(y).isin([label for label, folded in self.fold.items() if folded is None])

    def truth(self, y: np.ndarray, classes: int) -> np.ndarray:
        """Labels as `decode` numbers them. One that the model lacks gets a number that it never gives."""
        codes, labels = pd.factorize(y, use_na_sentinel=False)
        known = self.labels if self.classes is not None else range(classes)
        places = match_labels([self.fold.get(label) or label for label in labels.tolist()], known)
        return np.where(places == UNKNOWN, classes + np.arange(len(places)), places)[codes]

    def physical(self, sites: Sites) -> Sites:
        return self.hardware.expand(sites)

    def logical(self, damage: Damage) -> Damage:
        return damage if self.hardware is DIRECT else self.hardware.checked_reduce(damage, self.network.sites)

    @property
    def bits(self) -> int:
        """The bits that store the synapses' weights, protection included."""
        sites = self.network.sites
        return sum(group.size * group.storage.bits for group in sites.synapses()) + self.hardware.extra_bits(sites)

    @property
    def off_chip(self) -> list[str]:
        """The parts that no fault can reach."""
        parts = ["the input encoder"] if self.encoder else []
        parts += ["the linear readout"] if isinstance(self.decoder, Readout) else []
        return parts + self.hardware.off_chip

    @property
    def expected(self) -> Expected:
        """What this model wants of a table."""
        target, header = (self.origin.target, self.origin.header) if self.origin else (None, ())
        classes = self.classes or ()
        if not self.columns or (all(name.isdecimal() for name in self.columns.names) and not header):
            return Expected(self.encoder.features if self.encoder else self.network.input_width, classes=classes)
        names = self.columns.names
        text = tuple(name for name, kinds in zip(names, self.columns.categories, strict=True) if kinds is not None)
        return Expected(len(names), names, text, target, header, classes)


def check_finite(rows: Any) -> None:
    start = 0
    for block in blocks(rows):
        if not np.isfinite(block).all():
            row, feature = np.argwhere(~np.isfinite(block))[0]
            raise InputError(
                f"row {start + row + 1}, feature {feature + 1} is {block[row, feature]}. Only a model trained on a "
                "table, or on rows with gaps, fills missing values; none takes infinite ones."
            )
        start += len(block)
