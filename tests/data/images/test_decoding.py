import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from ablate.errors import InputError
from tests.data.made_up import accuracy, folder, noise, opened, save

PETS = {"train/cat": 3, "train/dog": 3, "val/cat": 1, "val/dog": 1}


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
def test_every_unreadable_file_is_named_before_training(tmp_path, cache_bytes):
    root = folder(tmp_path, PETS)
    for name in ("train/cat/cut.jpg", "val/dog/cut.png"):
        path = save(root / name, noise(0, (64, 64, 3)))
        path.write_bytes(path.read_bytes()[:1500])
    (root / "train/dog/empty.jpg").touch()
    (root / "train/dog/page.png").write_text("<html>404</html>")
    (root / "train/dog/gone.png").symlink_to(root / "nowhere")
    save(root / "train/dog/depth.tif", np.full((8, 8), np.nan, np.float32))
    with pytest.raises(InputError, match="6 of the images") as caught:
        opened(root, cache_bytes=cache_bytes)
    for name in ("cut.jpg", "cut.png", "empty.jpg", "page.png", "gone.png", "depth.tif"):
        assert name in str(caught.value)


def test_an_image_that_is_a_bomb_is_refused(tmp_path):
    (folder(tmp_path, PETS) / "train/cat/huge.pbm").write_bytes(b"P4 14000 14000 ")  # the header must be enough
    with pytest.raises(InputError, match=r"huge\.pbm.*exceeds limit"):
        opened(tmp_path)


def test_channels_follow_the_content_unless_they_are_given(tmp_path):
    root = folder(tmp_path, PETS, shape=(8, 8))
    save(root / "train/cat/grey_as_rgb.jpg", Image.fromarray(noise(7, (8, 8))).convert("RGB"))
    grey = opened(root)
    assert grey.channels == 1
    assert np.array_equal(opened(root, channels=3).train.images, grey.train.images.repeat(3, axis=1))

    save(root / "val/dog/z.png", noise(8))
    assert np.array_equal(opened(root).train.images, grey.train.images.repeat(3, axis=1))
    assert np.array_equal(opened(root, channels=1).val.images[-1, 0], Image.fromarray(noise(8)).convert("L"))
    assert opened(root, cache_bytes=1000).streamed  # it would hold one channel and not three
    assert not opened(root, cache_bytes=1000, channels=1).streamed


def untidy_forms(rgb):
    """(file name, the image as stored, save options, what a viewer shows)."""
    image = Image.fromarray(rgb)
    grey, palette = image.convert("L"), image.quantize(16)
    turned = Image.Exif()
    turned[0x0112] = 6
    hidden = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    hidden[:2, :, 3] = 0
    on_white = rgb.copy()
    on_white[:2] = 255
    deep = np.asarray(grey).astype(np.uint16) * 257
    return [
        ("upper.PNG", image, {}, image),
        ("with spaces ü 猫.Bmp", image, {}, image),
        ("misnamed.JPG", image, {"format": "PNG"}, image),
        ("grey.png", grey, {}, grey),
        ("grey alpha.png", grey.convert("LA"), {}, grey),
        ("palette.gif", palette, {}, palette),
        ("alpha.png", hidden, {}, Image.fromarray(on_white)),
        ("print.tif", image.convert("CMYK"), {}, image),
        ("deep.png", deep, {}, grey),
        ("deep.pgm", deep, {}, grey),
        ("big endian.TIFF", deep.astype(">u2"), {}, grey),
        ("float.tif", np.asarray(grey, np.float32) / 255, {}, grey),
        ("turned.png", image.rotate(90, expand=True), {"exif": turned}, image),
        ("turned.tif", image.rotate(90, expand=True), {"exif": turned}, image),
    ]


def test_an_untidy_folder_equals_its_clean_twin(tmp_path):
    clean, untidy = tmp_path / "clean", tmp_path / "my photos é"
    for number, split in enumerate(["train", "val"]):
        for label, name in enumerate(["café", "tea pot"]):
            stored_as = unicodedata.normalize("NFD", name) if split == "val" else name
            for index in range(14):
                rgb = noise([number, label, index], (8 + 3 * index, 20 + index, 3)) // 2 + 127 * label
                file, stored, options, shown = untidy_forms(rgb)[index]
                save(clean / split / name / f"{index:02}.png", shown.convert("RGB"))
                save(untidy / split.title() / stored_as / f"{index:02} {file}", stored, **options)
    for place in (untidy, untidy / "Train", untidy / "Train/café"):
        save(place / ".ipynb_checkpoints/x-checkpoint.png", noise(0))
        save(place / "__MACOSX/x.png", noise(1))
        for litter in ("._x.jpg", "Thumbs.db", ".DS_Store", "desktop.ini"):
            (place / litter).write_bytes(b"\0\5\26\7")
    shutil.copy(untidy / "Train/café/00 upper.PNG", untidy / "Val/tea pot/copy.png")

    expected = opened(clean)
    for found in (opened(untidy), opened(untidy, cache_bytes=1)):
        assert found.classes == expected.classes == ["café", "tea pot"]
        assert found.train.labels.tolist() == found.val.labels.tolist() == [0] * 14 + [1] * 14
        assert (found.fingerprint, found.mean, found.std) == (expected.fingerprint, expected.mean, expected.std)
        assert accuracy(found) == accuracy(expected)
    assert accuracy(expected)[0] > 0.9


def test_jpegs_from_cameras_and_printers_look_as_they_do_in_a_viewer(tmp_path):
    upright = np.zeros((32, 32, 3), np.uint8)
    upright[:16, :, 0] = upright[16:, :, 2] = 200
    exif = Image.Exif()
    exif[0x0112] = 6
    folder(tmp_path, PETS)
    save(tmp_path / "val/dog/y.jpg", Image.fromarray(upright).rotate(90), exif=exif, subsampling=0)
    save(tmp_path / "val/dog/z.jpg", Image.fromarray(upright).convert("CMYK"))
    found = opened(tmp_path, image_size=32).val.images[-2:].transpose(0, 2, 3, 1)
    assert np.abs(found.astype(int) - upright).max() <= 4
