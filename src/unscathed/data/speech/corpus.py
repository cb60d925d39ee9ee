"""A folder of labelled speech, such as TIMIT, as frames of cepstra."""

import re
from pathlib import Path

import numpy as np

from unscathed.data.dataset import Dataset
from unscathed.data.speech.frames import Frames
from unscathed.support.errors import InputError, import_extra, reading
from unscathed.support.progress import advance

_AUDIO = (".wav", ".flac", ".sph")
_WINDOW_SECONDS, _SHIFT_SECONDS = 0.025, 0.010
# An aligner may round the last label's end up to a frame's.
_OVERRUN_SECONDS = 0.1
_SILENCES = ["bcl", "dcl", "gcl", "pcl", "tcl", "kcl", "epi", "h#", "pau"]
# TIMIT's 61 phones are scored as 39 (Lee and Hon, 1989).
TIMIT_FOLD: dict[str, str | None] = {
    "ao": "aa", "ax": "ah", "ax-h": "ah", "axr": "er", "ix": "ih", "ux": "uw", "el": "l", "em": "m",
    "en": "n", "nx": "n", "eng": "ng", "hv": "hh", "zh": "sh", "q": None,
    **dict.fromkeys(_SILENCES, "sil"),
}  # fmt: skip


def cepstra(samples: np.ndarray, rate: int) -> np.ndarray:
    """Energy and 12 cepstra with their first and second differences, shape (frames, 39).

    `samples` are on the scale of 16-bit integers.
    """
    kaldi = import_extra("kaldi_native_fbank", "speech")
    options = kaldi.MfccOptions()
    options.frame_opts.samp_freq = rate
    options.frame_opts.dither = 0
    options.frame_opts.window_type = "hamming"
    computer = kaldi.OnlineMfcc(options)
    computer.accept_waveform(rate, samples.tolist())
    computer.input_finished()
    if computer.num_frames_ready == 0:
        raise InputError("it is shorter than one 25 ms window.")
    static = np.array([computer.get_frame(n) for n in range(computer.num_frames_ready)], np.float32)
    slope = _difference(static)
    return np.hstack([static, slope, _difference(slope)])


def _difference(values: np.ndarray) -> np.ndarray:
    """The slope of a line fitted to five frames."""
    padded = np.pad(values, ((2, 2), (0, 0)), mode="edge")
    return (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10


def _part(root: Path, name: str) -> Path:
    for pattern in ("*", "*/*", "*/*/*"):
        found = [path for path in root.glob(pattern) if path.name.lower() == name and path.is_dir()]
        if len(found) > 1:
            raise InputError(f"{root} holds both {found[0]} and {found[1]}. Name the folder of one corpus.")
        if found:
            return found[0]
    raise InputError(
        f"{root} has no {name} folder. A corpus has train/ and test/, with audio and .phn files. "
        "A folder of images holds PNG, JPEG, BMP, GIF, TIFF, WebP or PPM files."
    )


def _utterances(folder: Path) -> list[tuple[Path, Path]]:
    """Each recording with its label file. SA1.WAV and SA1.WAV.wav are one recording."""
    recordings: dict[str, Path] = {}
    labels: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        stem, suffix = path.stem.lower().removesuffix(".wav"), path.suffix.lower()
        if not path.name.startswith(".") and stem not in ("sa1", "sa2") and suffix in (*_AUDIO, ".phn"):
            (labels if suffix == ".phn" else recordings).setdefault(str(path.parent / stem).lower(), path)
    for key in sorted(recordings.keys() ^ labels.keys()):
        if key in recordings:
            raise InputError(f"{recordings[key]} has no .phn file beside it. Add one, or remove the recording.")
        raise InputError(f"{labels[key]} has no recording beside it. Add one, or remove the label file.")
    if not recordings:
        raise InputError(f"{folder} holds no .wav, .flac or .sph recordings.")
    return [(recordings[key], labels[key]) for key in sorted(recordings)]


def _frame_labels(path: Path, frames: int, length: int, rate: int) -> np.ndarray:
    """The phone at the centre of each frame's window; "" where there is none. `length` is in samples."""
    centres = np.arange(frames) * int(_SHIFT_SECONDS * rate) + int(_WINDOW_SECONDS * rate) // 2
    labels = np.full(frames, "", dtype=object)
    with reading(path, "label file"):
        for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            if not (match := re.fullmatch(r"\s*(\d+)\s+(\d+)\s+(\S+)\s*", line)):
                raise InputError(f"line {number} is not `start_sample end_sample phone`: {line[:60]!r}.")
            start, stop = int(match[1]), int(match[2])
            if stop > length + _OVERRUN_SECONDS * rate:
                raise InputError(
                    f"it labels up to sample {stop:,}, but its recording has {length:,}. "
                    "Is that cut short, or resampled since it was labelled?"
                )
            labels[centres.searchsorted(start) : centres.searchsorted(stop)] = match[3].lower()
        if not labels.any():
            raise InputError("it labels no frame of its recording.")
    return labels


def read_corpus(root: Path) -> Dataset:
    """Every labelled frame under `root`. Those under test/ are the test rows."""
    train, test = (_utterances(_part(root, name)) for name in ("train", "test"))
    soundfile = import_extra("soundfile", "speech")
    features, labels, first_rate = [], [], None
    for done, (recording, label_file) in enumerate(train + test, 1):
        with reading(recording, "recording"):
            samples, rate = soundfile.read(recording, dtype="float32", always_2d=True)
            first_rate = first_rate or rate
            if rate != first_rate:
                raise InputError(f"it is sampled at {rate} Hz, but {train[0][0]} at {first_rate} Hz. Resample it.")
            features.append(cepstra(samples.mean(axis=1) * 32768, rate))
        labels.append(_frame_labels(label_file, len(features[-1]), len(samples), rate))
        advance("Reading speech", done, len(train) + len(test))
    lengths = [len(each) for each in features]
    ends = np.cumsum(lengths)
    bounds = np.repeat(np.column_stack([ends - lengths, ends - 1]), lengths, axis=0).astype(np.int32)
    phones = np.concatenate(labels)
    rows = np.flatnonzero(phones != "")
    notes = [f"{len(train):,} training and {len(test):,} test recordings"]
    if len(rows) < len(phones):
        notes.append(f"left out {len(phones) - len(rows):,} frames without a label")
    return Dataset(
        Frames(np.concatenate(features), bounds, rows),
        phones[rows].astype(str),
        root.resolve().name,
        test_rows=np.flatnonzero(rows >= ends[len(train) - 1]),
        fold=TIMIT_FOLD if "h#" in phones else {},
        notes=tuple(notes),
    )
