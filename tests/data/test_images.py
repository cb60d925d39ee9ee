import sys

import numpy as np
import pytest
from PIL import Image

import unscathed as us
from unscathed.data.tables.reading import Expected

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def save(folder, *names, image=None, **options):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.fromarray(RGB)).save(folder / name, **options)


def palette():
    image = Image.frombytes("P", (6, 4), bytes(range(24)))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.fromarray(RGB), "a.BMP", RGB / 255),
        (Image.fromarray(np.dstack([RGB, GREY])), "a.png", RGB / 255),
        (palette(), "a.png", RGB / 255),
        (palette(), "a.gif", RGB / 255),
        (Image.fromarray(GREY), "a.pgm", GREY / 255),
        (Image.fromarray(GREY > 99), "a.png", GREY > 99),
        (Image.fromarray(GREY * np.uint16(200)), "a.png", GREY * (200 / 65535)),
        (Image.fromarray(GREY * np.uint16(200)), "a.tif", GREY * (200 / 65535)),
    ],
)
def test_pixels_run_from_0_to_1_with_channels_first(tmp_path, image, name, expected):
    save(tmp_path, name, image=image)
    data = us.load_data(tmp_path)
    assert data.X.dtype == np.float32 and data.y is None
    np.testing.assert_allclose(data.X, [np.atleast_3d(expected).transpose(2, 0, 1)], atol=1e-7)


@pytest.mark.parametrize("name", ["b.png", "b.tif"])
def test_a_photograph_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path, "a.png")
    save(tmp_path, name, image=Image.fromarray(np.rot90(RGB)), exif=exif)
    upright, turned = us.load_data(tmp_path).X
    assert np.array_equal(upright, turned)


def test_grey_beside_colour_and_normalisation(tmp_path):
    save(tmp_path, "a.png", image=Image.fromarray(GREY))
    options = {"mean": [0.1, 0.2, 0.3], "std": 0.5}
    expected = [(GREY / 255 - mean) / 0.5 for mean in options["mean"]]
    with pytest.raises(us.InputError, match="give 3 channels"):
        us.load_data(tmp_path, **options)
    np.testing.assert_allclose(us.load_data(tmp_path, channels=3, **options).X[0], expected, atol=1e-6)
    save(tmp_path, "b.png")
    np.testing.assert_allclose(us.load_data(tmp_path, **options).X[0], expected, atol=1e-6)


def test_unlike_sizes_need_a_size(tmp_path):
    save(tmp_path, "a.png")
    save(tmp_path, "b.png", image=Image.new("RGB", (20, 30), (255, 0, 51)))
    with pytest.raises(us.InputError, match=r"a.png is 4 × 6, and .*b.png is 30 × 20"):
        us.load_data(tmp_path)
    cropped, stretched = us.load_data(tmp_path, size=4).X, us.load_data(tmp_path, size=(4, 6)).X
    np.testing.assert_allclose(stretched[0], RGB.transpose(2, 0, 1) / 255, atol=1e-7)
    assert np.array_equal(cropped, stretched[..., 1:5])
    np.testing.assert_allclose(cropped[1, :, 2, 2], [1, 0, 0.2])


def test_classes_are_named_or_numbered_in_sorted_order(tmp_path):
    save(tmp_path / "zip", "dog/1.png", "cat/deep/1.png", "cat-2/1.png", "Yak/1.png", "cat/._1.png", ".cache/1.png")
    (tmp_path / "zip/cow").mkdir()
    (tmp_path / "zip/dog/notes.txt").touch()
    named = us.load_data(tmp_path, expected=Expected(classes=("cat", "dog")))
    assert named.y.tolist() == us.load_data(tmp_path).y.tolist() == ["Yak", "cat", "cat-2", "dog"]
    assert "left out 1 other files (.txt)" in named.describe() and not named.numbered_classes
    numbered = us.load_data(tmp_path, expected=Expected())
    assert numbered.y.tolist() == [0, 1, 2, 4] and "cow = 3" in numbered.describe()
    assert numbered.take(np.arange(2)).numbered_classes == ("Yak", "cat", "cat-2", "cow", "dog")
    assert us.load_data(tmp_path, task="agreement").y is None


def test_folders_that_are_numbers(tmp_path):
    save(tmp_path, *(f"{n}/a.png" for n in range(10)))
    assert us.load_data(tmp_path, expected=Expected()).y.tolist() == list(range(10))
    save(tmp_path, "10/a.png")
    assert us.load_data(tmp_path).y.tolist() == [0, 1, 10, *range(2, 10)]
    with pytest.raises(us.InputError, match="10 = 2"):
        us.load_data(tmp_path, expected=Expected())


def test_training_and_test_folders(tmp_path):
    save(tmp_path, "Train/a/1.png", "Train/b/1.png", "Train/b/2.png", "val/b/1.png", "test/1.png", "test/2.png")
    data = us.load_data(tmp_path, expected=Expected())
    assert data.y.tolist() == [0, 1, 1, 1] and [part.tolist() for part in data.split()] == [[0, 1, 2], [3]]
    assert "3 in Train/ and 1 in val/; left out 2 images" in data.describe()


def test_a_class_may_be_called_train(tmp_path):
    save(tmp_path, "bus/1.png", "train/1.png")
    (tmp_path / "bus/loop").symlink_to(tmp_path)
    assert us.load_data(tmp_path).y.tolist() == ["bus", "train"]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a/1.png", "b/1.png", "logo.png"], {}, "logo.png is in no class's folder"),
        (["train/a/1.png", "test/1.png"], {}, "only one of"),
        (["val/a/1.png", "test/a/1.png"], {}, "both test and val"),
        (["train/a/1.png", "train/c/1.png", "test/b/1.png"], {"expected": Expected()}, "lacks folders"),
        (["1.png"], {"size": 0}, "size must be"),
        (["1.png"], {"size": (3, 4, 6)}, "a height and a width"),
        (["1.png"], {"std": 0}, "above 0"),
        (["1.png"], {"target": "a"}, "not a table"),
        ([], {}, "A folder of images holds"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, names, options, message):
    save(tmp_path, *names)
    with pytest.raises(us.InputError, match=message):
        us.load_data(tmp_path, **options)


def test_a_file_that_is_not_one_whole_image_is_named(tmp_path):
    save(tmp_path, "a.tif", save_all=True, append_images=[Image.fromarray(GREY)])
    with pytest.raises(us.InputError, match=r"a\.tif: it holds several frames"):
        us.load_data(tmp_path)
    save(tmp_path, "a.tif", image=Image.fromarray(GREY.astype(np.float32)))
    with pytest.raises(us.InputError, match="unknown range"):
        us.load_data(tmp_path)
    (tmp_path / "a.tif").write_text("<html>")
    with pytest.raises(us.InputError, match=r"a\.tif is not a readable image"):
        us.load_data(tmp_path)


def test_a_corpus_with_a_picture_in_it_is_speech(tmp_path):
    save(tmp_path, "train/spectrum.png", "test/spectrum.png")
    (tmp_path / "train/a.phn").touch()
    with pytest.raises(us.InputError, match="no recording"):
        us.load_data(tmp_path)


def test_the_extra_is_named(tmp_path, monkeypatch):
    save(tmp_path, "a.png")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(us.InputError, match='"images" extra'):
        us.load_data(tmp_path)
