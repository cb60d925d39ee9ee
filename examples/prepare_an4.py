"""Turn a copy of CMU's AN4 corpus into a folder of audio and .phn files, by forced alignment.

    pip install pocketsphinx soundfile
    python examples/prepare_an4.py path/to/an4 an4-phones

The copy holds `etc/an4_train.fileids` and `etc/an4_train.transcription` (and the same for `test`), and
recordings under `wav/`. The labels are model-labelled: pocketsphinx's US English model places them.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from pocketsphinx import Decoder

RATE, SHIFT = 16_000, 160
# A frame's window is 25 ms long and frames are 10 ms apart, so a frame's own 10 ms start 7.5 ms into it.
DELAY = 120


def utterances(source: Path, part: str) -> Iterator[tuple[Path, str]]:
    """Each recording of a part, with its words."""
    names, lines = (
        (source / "etc" / f"an4_{part}.{kind}").read_text().strip().splitlines()
        for kind in ("fileids", "transcription")
    )
    for name, line in zip(names, lines, strict=True):
        places = [source / "wav" / f"{name.strip()}.{kind}" for kind in ("sph", "wav", "flac", "raw")]
        found = next((place for place in places if place.exists()), None)
        if found is None:
            sys.exit(f"{places[0]} is not there, nor as .wav, .flac or .raw.")
        yield found, " ".join(re.sub(r"</?s>|\(.*?\)", " ", line).lower().split())


def read(path: Path, byte_order: str) -> np.ndarray:
    if path.suffix == ".raw":
        return np.fromfile(path, ">i2" if byte_order == "big" else "<i2").astype(np.int16)
    samples, rate = soundfile.read(path, dtype="int16")
    if rate != RATE:
        sys.exit(f"{path} is sampled at {rate} Hz, and the aligner needs {RATE} Hz.")
    return samples


def align(decoder: Decoder, samples: np.ndarray, words: str) -> list[tuple[int, int, str]]:
    """The start, end and name of each phone. One pass places the words, a second the phones."""

    def decode() -> None:
        decoder.start_utt()
        decoder.process_raw(samples.tobytes(), full_utt=True)
        decoder.end_utt()

    decoder.set_align_text(words)
    decode()
    decoder.set_alignment()
    decode()
    phones = [phone for word in decoder.get_alignment() for phone in word]
    starts = [0, *(phone.start * SHIFT + DELAY for phone in phones[1:])]
    names = ["sil" if phone.name.startswith("+") else phone.name.lower() for phone in phones]
    return list(zip(starts, [*starts[1:], len(samples)], names, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--byte-order", choices=["little", "big"], default="little", help="of .raw files")
    arguments = parser.parse_args()
    if not (arguments.source / "etc" / "an4_train.fileids").exists():
        sys.exit(f"{arguments.source} has no etc/an4_train.fileids. Name the folder of AN4.")
    decoder = Decoder(samprate=RATE, bestpath=False, lm=None, loglevel="FATAL")
    for part in ("train", "test"):
        written = 0
        for recording, words in utterances(arguments.source, part):
            samples = read(recording, arguments.byte_order)
            try:
                phones = align(decoder, samples, words)
            except RuntimeError as error:
                print(f"Left out {recording}: {error}", file=sys.stderr)
                continue
            target = arguments.out / part / recording.parent.name / recording.name
            target.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(target.with_suffix(".flac"), samples, RATE)
            target.with_suffix(".phn").write_text("".join(f"{a} {b} {name}\n" for a, b, name in phones))
            written += 1
        print(f"Wrote {written} recordings to {arguments.out / part}.")


if __name__ == "__main__":
    main()
