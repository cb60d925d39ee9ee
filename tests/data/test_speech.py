"""The corpus reader on small files in TIMIT's layouts, and the front end against direct formulas."""

import numpy as np
import pytest

from unscathed.data.speech.corpus import TIMIT_FOLD, cepstra, read_corpus
from unscathed.data.speech.frames import Frames
from unscathed.support.errors import InputError

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("kaldi_native_fbank")

# 4,000 samples make 23 frames, centred on samples 200, 360, ...; the last label ends before the audio.
LABELS = "0 1000 h#\n1000 1800 ix\n1800 2000 q\n2000 3500 s\n"
PHONES = ["h#"] * 5 + ["ix"] * 5 + ["q"] * 2 + ["s"] * 9


def noise(seed=0, length=4000):
    return np.random.default_rng(seed).integers(-3000, 3000, length).astype(np.int16)


def sphere(samples, order="<", rate=16000):
    """TIMIT's header, which has no sample_coding field."""
    fields = [
        "NIST_1A", "   1024", "database_id -s5 TIMIT", "channel_count -i 1",
        f"sample_count -i {len(samples)}", f"sample_rate -i {rate}", "sample_n_bytes -i 2",
        f"sample_byte_format -s2 {'01' if order == '<' else '10'}", "sample_sig_bits -i 16", "end_head\n",
    ]  # fmt: skip
    return "\n".join(fields).encode().ljust(1024) + samples.astype(f"{order}i2").tobytes()


def write_timit(root, case=str.upper, order="<", under="TIMIT", twins=False):
    for seed, name in enumerate(["train/dr1/fa0/si1", "train/dr1/fa0/sa1", "train/dr2/mb0/sx2", "test/dr1/mc0/si3"]):
        audio = root / under / case(f"{name}.wav")
        audio.parent.mkdir(parents=True, exist_ok=True)
        audio.write_bytes(sphere(noise(seed), order))
        audio.with_suffix(case(".phn")).write_text(LABELS)
        audio.with_suffix(case(".txt")).write_text("0 4000 Some words.")
        if twins:
            soundfile.write(f"{audio}.wav", noise(seed), 16000)
    return root


@pytest.mark.parametrize(
    "layout",
    [{}, {"case": str.lower}, {"order": ">"}, {"under": "."}, {"under": "timit/data", "twins": True}],
)
def test_timit_layouts_give_the_same_frames(tmp_path, layout):
    data = read_corpus(write_timit(tmp_path, **layout))
    assert data.y.tolist() == PHONES * 3
    assert data.test_rows.tolist() == list(range(42, 63))
    assert data.fold == TIMIT_FOLD
    wanted = np.concatenate([cepstra(noise(seed).astype(np.float32), 16000)[:21] for seed in (0, 2, 3)])
    np.testing.assert_allclose(np.asarray(data.X)[:, 5 * 39 : 6 * 39], wanted, atol=1e-4)


def test_the_fold_leaves_39_of_61_phones():
    kept = "iy ih eh ey ae aa aw ay ah oy ow uh uw er jh ch b d g p t k dx s sh z f th v dh m n ng l r w y hh"
    phones = set(kept.split()) | set(TIMIT_FOLD)
    assert len(phones) == 61
    assert len({TIMIT_FOLD.get(phone, phone) for phone in phones} - {None}) == 39


def test_energy_and_differences_follow_their_formulas():
    samples = noise().astype(np.float64)
    features = cepstra(samples, 16000)
    assert features.shape == (23, 39)
    assert features[3, 0] == pytest.approx(np.log(400 * samples[480:880].var()), rel=1e-5)
    for start in (0, 13):
        slopes = np.polyfit(np.arange(5), features[8:13, start : start + 13], 1)[0]
        np.testing.assert_allclose(features[10, start + 13 : start + 26], slopes, atol=1e-4)


def test_context_stays_within_an_utterance():
    bounds = np.array([[0, 2]] * 3 + [[3, 4]] * 2)
    frames = Frames(np.arange(5.0)[:, None], bounds, np.arange(5))
    assert np.asarray(frames[np.array([2, 3])]).tolist() == [
        [0, 0, 0, 0, 1, 2, 2, 2, 2, 2, 2],
        [3, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4],
    ]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".PHN", None, r"SX2\.WAV has no \.phn file"),
        (".WAV", None, r"SX2\.PHN has no recording"),
        (".WAV", sphere(noise(), rate=8000), r"SX2\.WAV: it is sampled at 8000 Hz, but .*SI1\.WAV at 16000"),
        (".WAV", b"not audio", r"SX2\.WAV is not a readable recording"),
        (".WAV", sphere(noise(length=100)), r"SX2\.WAV: it is shorter than"),
        (".WAV", sphere(noise())[:3000], r"SX2\.PHN: it labels up to sample 3,500, but"),
        (".PHN", b"0 1000\n", r"SX2\.PHN: line 1 is not"),
        (".PHN", b"0.0 0.25 s\n", r"SX2\.PHN: line 1 is not"),
        (".PHN", b"", r"SX2\.PHN: it labels no frame"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_is_named(tmp_path, suffix, content, message):
    path = write_timit(tmp_path) / f"TIMIT/TRAIN/DR2/MB0/SX2{suffix}"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path)


def test_a_folder_that_is_no_corpus_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no train folder"):
        read_corpus(tmp_path)
