"""A folder of images, with a subfolder for each class or with none."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unscathed.data import arrays
from unscathed.data.arrays import LazyArray
from unscathed.data.dataset import Dataset
from unscathed.data.labels import as_numbers
from unscathed.support.errors import InputError, check_choice, check_count, import_extra, listing, reading
from unscathed.support.progress import advance

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_TRAINING, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_ORIENTATION = 0x0112
_LONGEST_SIDE = 2**14


@dataclass(frozen=True)
class ImageOptions:
    """How pixels become inputs. `load_data` describes each option."""

    size: int | Sequence[int] | None = None
    channels: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None


def visible_files(folder: Path) -> list[Path]:
    """All files below a folder that are not hidden, in the order of torchvision's ImageFolder."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        above = {each.resolve() for each in (Path(parent), *Path(parent).parents)} if folders else set()
        # A link back to a folder above would be followed for ever.
        folders[:] = [name for name in folders if _is_visible(name) and Path(parent, name).resolve() not in above]
        found += [(parent, name) for name in names if _is_visible(name)]
    return [Path(*each) for each in sorted(found)]


def _raise(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))


def _by_class(folder: Path, images: list[Path], labelled: bool) -> tuple[list[Path], list[str]]:
    """The images below a folder, and the class of each if they are in subfolders."""
    depth = len(folder.parts)
    inside = [path for path in images if path.parts[:depth] == folder.parts]
    inside.sort(key=lambda path: path.parts[depth])
    loose = [path for path in inside if len(path.parts) == depth + 1]
    if not labelled or len(loose) == len(inside):
        return inside, []
    if loose:
        raise InputError(f"{loose[0]} is in no class's folder, but other images are. Move it into one, or away.")
    return inside, [path.parts[depth] for path in inside]


def _parts(root: Path, images: list[Path]) -> list[Path]:
    """The folder that holds the classes or, where the data comes split, its training folder and its test folder."""
    depth = len(root.parts)
    tops = {path.parts[depth] for path in images}
    if len(tops) == 1 and all(len(path.parts) > depth + 2 for path in images):
        return _parts(root / tops.pop(), images)
    named = {name.lower(): root / name for name in tops}
    training, tests = ([named[name] for name in names if name in named] for names in (_TRAINING, _TEST))
    if training and tests:
        # Competitions publish their test images without classes, and then the validation images serve.
        return [training[0], next((each for each in tests if _subfolders(each)), tests[0])]
    if len(tests) > 1:
        raise InputError(f"{root} holds both {tests[0].name} and {tests[1].name}. Name one of those folders.")
    return [root]


def read_images(root: Path, files: list[Path], options: ImageOptions, labelled: bool, numbered: bool) -> Dataset:
    """The images among the `files` below `root`. With `numbered`, labels are the classes' places in sorted order."""
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    folders = _parts(root, images)
    groups = [_by_class(folder, images, labelled) for folder in folders]
    if len({bool(names) for _, names in groups}) > 1:
        raise InputError(f"only one of {listing(folders)} has a subfolder for each class. Name that one, or the other.")
    paths, names = [path for inside, _ in groups for path in inside], [name for _, own in groups for name in own]
    y, classes, remarks = _labels(names, folders, numbered)
    X, notes = _pixels(paths, options)
    test_rows = None
    if len(folders) > 1:
        test_rows = np.arange(len(groups[0][0]), len(paths))
        notes.append(f"{len(groups[0][0]):,} in {folders[0].name}/ and {len(test_rows):,} in {folders[1].name}/")
    if len(paths) < len(images):
        notes.append(f"left out {len(images) - len(paths):,} images in other folders")
    if others := Counter(path.suffix.lower() or path.name for path in files if path.suffix.lower() not in SUFFIXES):
        notes.append(f"left out {others.total():,} other files ({listing(others, 4)})")
    return Dataset(X, y, root.resolve().name, test_rows, notes=(*notes, *remarks), numbered_classes=classes)


def _labels(names: list[str], folders: list[Path], numbered: bool) -> tuple[Any, tuple[str, ...], list[str]]:
    """The labels, the classes that they are the numbers of if so, and notes."""
    if not names:
        return None, (), []
    classes = sorted({name for folder in folders for name in _subfolders(folder)})
    places, values = np.searchsorted(classes, names), as_numbers(classes)
    if not numbered:
        return (np.array(classes) if values is None or len(set(values)) < len(classes) else values)[places], (), []
    pairs = listing((f"{name} = {place}" for place, name in enumerate(classes)), 6)
    remedy = "Give the model its classes, in the order of its outputs."
    if len(classes) < 2 or classes != _subfolders(folders[0]):
        raise InputError(f"{folders[0]} lacks folders for some classes, so their numbers are unknown. {remedy}")
    if all(map(str.isdecimal, classes)) and list(map(int, classes)) != list(range(len(classes))):
        raise InputError(
            f"the folders' names could be the numbers of the model's outputs, but sorted as ImageFolder sorts them "
            f"they get other numbers: {pairs}. {remedy}"
        )
    return places, tuple(classes), [f"the model names no classes, so they are numbered in sorted order ({pairs})"]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pillow = import_extra("PIL.Image", "images")
    with reading(path, "image"), pillow.open(path, formats=_FORMATS) as image:
        yield image


def _upright(image: Any) -> Any:
    return import_extra("PIL.ImageOps", "images").exif_transpose(image)


def _has_16_bits(image: Any) -> bool:
    return bool(image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")))


def _pixels(paths: list[Path], options: ImageOptions) -> tuple[Any, list[str]]:
    """The images as an array, which stays on disk if it is large, and notes on them."""
    sizes: dict[tuple[int, int], Path] = {}
    counts: Counter[str] = Counter()
    for done, path in enumerate(paths, 1):
        with _opened(path) as image:
            if image.mode in ("I", "F") and not _has_16_bits(image):
                raise InputError("its pixels are floats or signed numbers of unknown range. Save it with 8 or 16 bits.")
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise InputError("it holds several frames. Save each as an image of its own.")
            turned = image.getexif().get(_ORIENTATION) in range(2, 9)
            sizes.setdefault((_upright(image) if turned else image).size[::-1], path)
            grey = image.mode in ("1", "L", "LA") or _has_16_bits(image)
            counts.update(colour=not grey, turned=turned, transparent=image.has_transparency_data)
        advance("Finding images", done, len(paths))
    if options.size is None and len(sizes) > 1:
        first, second = (f"{path} is {height} × {width}" for (height, width), path in list(sizes.items())[:2])
        raise InputError(f"the images differ in size: {first}, and {second}. Give the size that the model takes.")
    read = _ImageReader(paths, options, next(iter(sizes)), 3 if counts["colour"] else 1)
    X = LazyArray(read, np.arange(len(paths)), read.shape, np.dtype(np.float32))
    notes = [read.in_words]
    notes += [f"turned {counts['turned']:,} upright by their EXIF tags"] * bool(counts["turned"])
    notes += [f"ignored the transparency of {counts['transparent']:,}"] * bool(counts["transparent"])
    return (X if X.nbytes > arrays.MEMORY_BYTES else np.asarray(X)), notes


class _ImageReader:
    """Reads images by their numbers, as (value from 0 to 1 − mean) / std in the `shape` (channels, height, width)."""

    def __init__(self, paths: list[Path], options: ImageOptions, size: tuple[int, int], channels: int):
        """`size` and `channels` are the images' own, and serve where the options give none."""
        sides = np.ravel(size if options.size is None else options.size).tolist()
        if len(sides) not in (1, 2):
            raise InputError(f"size is one number, or a height and a width, not {options.size!r}.")
        for side in sides if options.size is not None else ():
            check_count("size", side, 1, _LONGEST_SIDE)
        channels = channels if options.channels is None else options.channels
        check_choice("number of channels", channels, (1, 3))
        self.mean = _per_channel("mean", options.mean, 0, channels)
        self.std = _per_channel("std", options.std, 1, channels)
        if np.any(self.std <= 0):
            raise InputError(f"std must be above 0, not {options.std!r}.")
        words = f"{'grey' if channels == 1 else 'RGB'} images of {sides[0]} × {sides[-1]} pixels"
        if options.size is not None:
            words += " (scaled, and cropped at the centre)" if len(sides) == 1 else " (stretched to that size)"
        self.in_words = words + (" from 0 to 1" if options.mean is None and options.std is None else ", normalised")
        self.shape, self.crop = (channels, sides[0], sides[-1]), len(sides) == 1
        self.paths = [path.absolute() for path in paths]
        self.modified = [path.stat().st_mtime_ns for path in paths]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.shape), np.float32)
        for place, row in enumerate(rows):
            with _opened(self.paths[row]) as image:
                if self.paths[row].stat().st_mtime_ns != self.modified[row]:
                    raise InputError("it has changed since it was first read. Every trial must see the same data.")
                mode, white = ("F", 65535) if _has_16_bits(image) else ("L" if self.shape[0] == 1 else "RGB", 255)
                image = _upright(image)
                # Pillow warns of a palette with transparency unless it goes by way of RGBA.
                image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
                pixels = np.atleast_3d(np.asarray(self._resized(image), np.float32)).transpose(2, 0, 1)
                values[place] = (pixels / white - self.mean) / self.std
        return values

    def _resized(self, image: Any) -> Any:
        """As by torchvision's Resize and, for a size of one number, its CenterCrop."""
        height, width = self.shape[1:]
        scaled = [height * side // min(image.size) for side in image.size] if self.crop else [width, height]
        left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
        bilinear = import_extra("PIL.Image", "images").Resampling.BILINEAR
        return image.resize(tuple(scaled), bilinear).crop((left, top, left + width, top + height))


def _per_channel(name: str, given: Any, default: float, channels: int) -> np.ndarray:
    values = np.ravel(default if given is None else given)
    if values.dtype.kind not in "iuf" or len(values) not in (1, channels) or not np.isfinite(values).all():
        hint = " The images are grey; give 3 channels to read them as RGB." if (channels, len(values)) == (1, 3) else ""
        raise InputError(f"{name} must be one number, or one for each of {channels} channels, not {given!r}.{hint}")
    return values.astype(np.float32)[:, None, None]
