"""Reading the data that a name or a path stands for: a built-in set, a table, arrays, images or speech."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from unscathed.data import images
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.data.speech.corpus import read_corpus
from unscathed.data.tables.reading import Expected, read_table
from unscathed.support import files, limits
from unscathed.support.errors import InputError, listing, reading, unknown

BUILT_IN = {"iris": "load_iris", "wine": "load_wine", "cancer": "load_breast_cancer", "digits": "load_digits"}


def load_data(
    source: str | Path,
    *,
    task: str | None = None,
    target: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    expected: Expected | None = None,
    labelled: bool = True,
) -> Dataset:
    """Read a built-in set, a table, an .npz with X and perhaps y, or a folder of images or of labelled speech.

    Parameters
    ----------
    task
        With "regression" the targets are quantities, and "agreement" needs none. Otherwise they are labels.
        Images have no quantities, so their regression is measured from the undamaged outputs.
    target
        A table's target column, by name or by number from 1.
    ignore, keep
        Columns to leave out; columns to use although they look like row ids or mix numbers and text.
    size
        For images. With one number the shorter side is scaled to it, and a square is cut from the centre. To a
        (height, width), the image is stretched.
    channels
        For images: 1 for grey or 3 for RGB. By default it is 1 only if all images are grey.
    mean, std
        For images: a pixel from 0 to 1 becomes (pixel − mean) / std. Each is one number, or one for each channel.
    expected
        The columns and the classes that a model wants.
    labelled
        False reads rows to predict, which need no labels.
    """
    path, built_in, options = Path(source), str(source) in BUILT_IN, images.ImageOptions(size, channels, mean, std)
    labelled, continuous = labelled and task != "agreement", task == "regression"
    is_folder = not built_in and path.is_dir()
    is_table = not built_in and not is_folder and path.suffix.lower() != ".npz"
    inside = images.visible_files(path) if is_folder else []
    suffixes = {each.suffix.lower() for each in inside}
    # A folder with phone labels is speech, whatever pictures lie in it too.
    has_images = ".phn" not in suffixes and not suffixes.isdisjoint(images.SUFFIXES)
    if not is_table and (target or ignore or keep):
        raise InputError(f"{source} is not a table, so it takes no --target, --ignore or --keep.")
    if not has_images and any(each is not None for each in (size, channels, mean, std)):
        raise InputError(f"{source} is not a folder of images, so it takes no size, channels, mean or std.")
    if continuous and labelled and (built_in or (is_folder and not has_images)):
        raise InputError(f"{source} holds no quantities to predict. For regression, give a table or an .npz file.")
    if built_in:
        from sklearn import datasets

        bunch = getattr(datasets, BUILT_IN[str(source)])()
        return Dataset(bunch.data, bunch.target, str(source))
    if has_images:
        numbered = expected is not None and not expected.classes
        return images.read_images(path, inside, options, labelled and not continuous, numbered)
    if is_folder:
        return read_corpus(path)
    if not path.exists() and not path.suffix and len(path.parts) == 1:
        raise InputError(f"{unknown('data', source, BUILT_IN)} Or give the path of a file.")
    files.existing(path, limits.TEXT_BYTES if is_table else limits.ARRAY_BYTES)
    with reading(path, "table" if is_table else ".npz file"):
        if is_table:
            return read_table(path, target, ignore, keep, expected, labelled, continuous)
        return _arrays(path, labelled, continuous)


def _arrays(path: Path, labelled: bool, continuous: bool) -> Dataset:
    files.check_unpacked_size(path, limits.ARRAY_BYTES)
    with np.load(path, allow_pickle=False) as arrays:
        # Targets under another name must not pass for data without any.
        if "X" not in arrays or (labelled and "y" not in arrays and len(arrays) > 1):
            raise InputError(f"it must hold arrays X and y, or X alone, but holds {listing(arrays) or 'none'}.")
        data = as_dataset(arrays["X"], arrays.get("y") if labelled else None)
    for name, values in (("X", data.X), ("y", data.y if continuous else None)):
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and np.isinf(values).any():
            row = np.argwhere(np.isinf(values))[0, 0] + 1
            raise InputError(f"{name} is infinite in row {row}. Mark a gap with NaN.")
    if continuous and data.y is not None and data.y.dtype.kind not in "biuf":
        raise InputError("regression needs numbers in y, but it holds text.")
    return replace(data, name=path.stem, continuous=continuous).labelled()
