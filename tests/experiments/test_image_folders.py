"""Image files in class folders: reading them, and training, scoring and labelling from the command line."""

import csv
import io
import json
import os
import shutil
import struct
import unicodedata
import zlib

import jax
import numpy as np
import optax
import pytest
from PIL import Image

from scaled_training.experiments import UserError, load_params, load_variables
from scaled_training.experiments.tasks.image.data import images
from scaled_training.experiments.tasks.image.data.images import Options
from scaled_training.experiments.tasks.image.data.load import load_held_out, load_images
from scaled_training.experiments.tasks.image.models import ResNet

pytestmark = pytest.mark.usefixtures("no_plots")

NAMES = ("=ant", "bée", "cat", "train")


def write(folder, x, y, names=NAMES):
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / names[label] / f"{index:03}.png")
    return folder


def write_splits(root, digits, train="train", test="test", names=NAMES):
    write(root / train, digits["x_train"], digits["y_train"], names)
    write(root / test, digits["x_test"], digits["y_test"], names)
    return root


def examples(x, y):
    return sorted(zip(y.tolist(), map(bytes, x), strict=True))


def load(path, **options):
    return load_images(str(path), Options(**options))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("train", "val"),
        ("train", "eval"),
        ("train", "dev"),
        ("Training", "Validation"),
        ("zip/seg_train/seg_train", "zip/seg_test/seg_test"),
    ],
)
def test_split_folders(tmp_path, digits, train, test, capsys):
    write_splits(tmp_path, digits, train, test)
    (tmp_path / test / "bée").rename(tmp_path / test / unicodedata.normalize("NFD", "bée"))
    for junk in (
        ".DS_Store",
        "cat/._000.png",
        "cat/Thumbs.db",
        "cat/notes.txt",
        ".ipynb_checkpoints/a.png",
        "_all.csv",
    ):
        (tmp_path / train / junk).parent.mkdir(exist_ok=True)
        (tmp_path / train / junk).write_text("junk")
    data = load(tmp_path)
    assert (data.train.class_names, data.image_shape, data.pixel_divisor) == (NAMES, (8, 8, 1), 255)
    for split, name in ((data.train, "train"), (data.test, "test")):
        assert examples(split.images, split.labels) == examples(digits[f"x_{name}"], digits[f"y_{name}"])
    assert "Skipped 2 files not of a known image type" in capsys.readouterr().out


def test_a_test_folder_may_lack_a_class_and_an_unlabelled_one_yields_to_val(tmp_path, digits):
    write_splits(tmp_path, digits, test="val", names=("1", "2", "10", "11"))
    (tmp_path / "val" / "2").rename(tmp_path / "test")
    data = load(tmp_path)
    assert data.train.class_names == ("1", "2", "10", "11")
    assert np.bincount(data.test.labels).tolist() == [6, 0, 5, 5]


def test_without_split_folders_a_fraction_of_each_class_is_held_out(tmp_path, digits):
    data = load(write(tmp_path / "a", digits["x_train"], digits["y_train"]), validation_fraction=0.25)
    assert np.bincount(data.test.labels).tolist() == [6] * 4
    both = [
        np.concatenate([getattr(split, part) for split in (data.train, data.test)]) for part in ("images", "labels")
    ]
    assert examples(*both) == examples(digits["x_train"], digits["y_train"])
    assert load((tmp_path / "a").rename(tmp_path / "b"), validation_fraction=0.25).fingerprint() == data.fingerprint()


def test_a_link_back_or_to_the_same_images_adds_none(tmp_path, digits):
    root = write_splits(tmp_path / "data", digits)
    expected = load(root).fingerprint()
    (root / "train/cat").rename(tmp_path / "elsewhere")
    links = {
        "train/cat": tmp_path / "elsewhere",
        "train/cat/root": root,
        "train/up": "..",
        "test/cat/up": "..",
        "top": "..",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert load(root).fingerprint() == expected


def test_files_that_are_not_used_are_reported(tmp_path, digits, capsys):
    few = {name: array[:8] for name, array in digits.items()}
    expected = load(write_splits(tmp_path, few)).fingerprint()
    write(tmp_path / "val", few["x_test"][:3], few["y_test"][:3])
    write(tmp_path / "runs/first", few["x_test"], few["y_test"]).joinpath(".lock").touch()
    assert load(tmp_path).fingerprint() == expected
    assert (
        f"Skipped 3 files outside the class folders that are used, such as {tmp_path}/val/" in capsys.readouterr().out
    )


@pytest.mark.parametrize("folders", [(".",), ("train", "test"), ("train/cat", "test/cat")])
def test_lists_and_features_among_class_folders_are_no_data_set(tmp_path, digits, folders):
    expected = load(write_splits(tmp_path, {name: array[:8] for name, array in digits.items()})).fingerprint()
    for folder in folders:
        (tmp_path / folder / "_classes.csv").write_text("filename,a,b,c,d\n000.png,1,0,0,0\n001.png,0,1,0,0\n")
        np.savez(tmp_path / folder / "features.npz", features=np.ones((8, 16)))
    assert load(tmp_path).fingerprint() == expected
    np.savez(tmp_path / "digits.npz", **digits)
    with pytest.raises(UserError, match=r"two data sets.*digits\.npz\. Which is meant"):
        load(tmp_path)


def save_deep_png(path, values):
    """By the format's description, as Pillow writes 16 bits only in grey."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize(("colours", "has_alpha"), [(1, False), (1, True), (3, False), (3, True)])
def test_16_bit_files_give_the_picture_whatever_part_they_fill(tmp_path, bits, colours, has_alpha):
    bright = np.random.default_rng(0).integers(0, 256, (4, 6, colours))
    pictures = {"train/a": bright, "train/b": bright // 8, "test/a": bright // 32}  # Dark ones stay dark.
    for name, picture in pictures.items():
        (tmp_path / name).mkdir(parents=True)
        alpha = np.full((4, 6, int(has_alpha)), 2**16 - 1)
        save_deep_png(tmp_path / name / "0.png", np.concatenate([picture << (bits - 8), alpha], axis=2))
    with pytest.raises(UserError, match=r"0\.png is a 16-bit file.*bit_depth=12"):
        load(tmp_path)
    if bits > 8:
        with pytest.raises(UserError, match=f"{bits - 1} bits can't hold"):
            load(tmp_path, bit_depth=bits - 1)
    data = load(tmp_path, bit_depth=bits)
    for got, picture in zip([*data.train.images, *data.test.images], pictures.values(), strict=True):
        np.testing.assert_array_equal(got, np.broadcast_to(picture, got.shape))
    dark = load_held_out(str(tmp_path), Options(image_shape=data.image_shape, bit_depth=bits))
    np.testing.assert_array_equal(dark.images, data.test.images)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"}), ("a.png", {}), ("a.webp", {"lossless": True})],
)
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_an_orientation_tag_is_applied_once(tmp_path, name, options, orientation, turns):
    stored, exif = np.arange(24, dtype=np.uint8).reshape(4, 6), Image.Exif()
    exif[0x0112] = orientation
    for folder in (tmp_path / split / label for split in ("train", "test") for label in "ab"):
        folder.mkdir(parents=True)
        Image.fromarray(stored).save(folder / name, exif=exif, **options)
    np.testing.assert_array_equal(load(tmp_path).train.images[0, ..., 0], np.rot90(stored, turns))


def sideways():
    """Stored black on the left, with a tag that turns it black on top."""
    image, exif = Image.fromarray(np.repeat([[0] * 16 + [255] * 16], 24, axis=0).astype(np.uint8)), Image.Exif()
    exif[0x0112] = 6
    return image, {"exif": exif}


ORANGE = (200, 100, 50)
FILES = {
    "large.JPG": (Image.new("RGB", (640, 480), ORANGE), {}, ORANGE),
    "print.jpeg": (Image.new("RGB", (9, 30), ORANGE).convert("CMYK"), {}, ORANGE),
    "palette.gif": (Image.new("RGB", (5, 5), ORANGE).quantize(), {}, ORANGE),
    "lossless.webp": (Image.new("RGB", (3, 2), ORANGE), {"lossless": True}, ORANGE),
    "grey.bmp": (Image.new("L", (7, 7), 90), {}, 90),
    "bits.tif": (Image.new("1", (7, 7), 1), {}, 255),
    "deep.png": (Image.fromarray(np.full((6, 6), 90 * 257, np.uint16)), {}, 90),
    "deep.pgm": (Image.new("I", (6, 6), 90 * 257), {}, 90),
    "clear.png": (Image.new("RGBA", (6, 6), (0, 0, 0, 0)), {}, 255),
    "half-clear.png": (Image.new("LA", (6, 6), (0, 128)), {}, 127),
    "phone.jpg": (*sideways(), np.array([0, 32, 223, 255])[:, None, None]),
}


def test_mixed_sizes_and_modes(tmp_path):
    for folder in (tmp_path / split / name for split in ("train", "test") for name in "ab"):
        folder.mkdir(parents=True)
        for name, (image, options, _) in FILES.items():
            image.save(folder / name, **options)
    assert load(tmp_path).image_shape == (32, 32, 3)
    for pixels, name in zip(load(tmp_path, image_size=4).test.images, sorted(FILES), strict=False):
        np.testing.assert_allclose(pixels, np.broadcast_to(FILES[name][2], (4, 4, 3)), atol=2, err_msg=name)


def flipped(data):
    return data[:70] + bytes([data[70] ^ 1]) + data[71:]


@pytest.mark.parametrize("change", [lambda data: data[:80], lambda data: b"", lambda data: b"<html>", flipped])
@pytest.mark.parametrize("file", ["train/cat/002.png", "test/cat/002.png"])
def test_a_broken_file_is_named(tmp_path, digits, file, change):
    path = write_splits(tmp_path, {name: array[:8] for name, array in digits.items()}) / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"Can't read the image {path}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "test/cat").rename(root / "test/dog"), "has the class dog"),
        (lambda root: (root / "train/dog").mkdir(), "dog holds no PNG"),
        (lambda root: shutil.copytree(root / "train", root / "train_small"), "both train and train_small"),
        (lambda root: (root / "train").rename(root / "val"), "no train folder"),
        (lambda root: [path.rename(path.parents[1] / path.name) for path in root.glob("*/*/*")], "no class folders"),
        (lambda root: (root / "test").rename(root / "car"), "Is .*train a class, like car beside it"),
        (lambda root: (root / "train").rename(root / "car"), "Is .*test a class, like car beside it"),
        (lambda root: (root / "train/cat/more").symlink_to(root / "train/train"), "are one folder"),
        (lambda root: (root / "test/cat/more").symlink_to(root / "train/cat"), "are one folder"),
        (
            lambda root: [os.renames(p, root / f"a{p.name}" / p.parent.name) for p in sorted(root.glob("*/*"))],
            "of its own",
        ),
    ],
)
def test_a_bad_layout_is_explained(tmp_path, digits, change, message):
    change(write_splits(tmp_path, {name: array[:8] for name, array in digits.items()}))
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_too_many_pixels_are_refused_with_the_remedy(tmp_path, digits, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 6000)
    with pytest.raises(UserError, match="Lower image_size"):
        load(write_splits(tmp_path, digits))


def test_the_resnet_has_the_usual_shapes():
    def shapes(side, **options):
        x = np.zeros((1, side, side, 3), np.float32)
        return jax.eval_shape(lambda: ResNet(10, **options).init(jax.random.key(0), x, False))["params"]

    # ResNet-20 with projection shortcuts.
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes(32, blocks=(3, 3, 3)))) == 272_474
    assert shapes(224)["Conv_0"]["kernel"].shape == (7, 7, 3, 16)


def test_train_a_resnet_then_score_and_label_without_the_data(command_line, digits, tmp_path):
    data, workdir = write_splits(tmp_path / "data", digits), tmp_path / "run"
    fields = (f"dataset={data}", "model=resnet", "model_args={'features': 8, 'blocks': (1,)}", "batch_size=16")
    flags = [
        f"--config.{field}"
        for field in (*fields, "num_epochs=14", "optimizer=adam", "learning_rate=0.02", "report=false")
    ]
    assert command_line("--config", "default", "--workdir", workdir, *flags)[0] == 0
    summary = json.loads((workdir / "summary.json").read_text())
    assert summary["test_accuracy"] > 0.7

    other = write(tmp_path / "other", digits["x_test"][1::2], digits["y_test"][1::2])
    shutil.rmtree(data)
    variables = {"params": load_params(workdir), **load_variables(workdir)}
    order = np.argsort(digits["y_test"][1::2], kind="stable")
    x, y = (digits[name][1::2][order] for name in ("x_test", "y_test"))
    logits = np.asarray(jax.jit(lambda x: ResNet(4, 8, (1,)).apply(variables, x, False))(x[..., None] / 255))

    status, printed, _ = command_line("--workdir", workdir, "--evaluate", other)
    loss = float(optax.softmax_cross_entropy_with_integer_labels(logits, y).mean())
    expected = {"test_loss": pytest.approx(loss, rel=0.02), "test_accuracy": np.mean(np.argmax(logits, 1) == y)}
    assert (status, json.loads(printed)) == (0, expected)

    status, printed, _ = command_line("--workdir", workdir, "--predict", other, "--config.batch_size=4")
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert (status, printed) == (0, (workdir / "predictions.csv").read_text())
    assert [row["file"] for row in rows] == sorted(map(str, other.glob("*/*.png")))
    assert [row["label"].lstrip("'") for row in rows] == [NAMES[label] for label in np.argmax(logits, 1)]
    np.testing.assert_allclose([float(row["probability"]) for row in rows], jax.nn.softmax(logits).max(1), atol=0.01)

    large = tmp_path / "large.bmp"
    Image.fromarray(digits["x_test"][0]).resize((40, 40), Image.Resampling.LANCZOS).convert("RGB").save(large)
    assert command_line("--workdir", workdir, "--predict", large)[1].splitlines()[1].startswith(f"{large},'=ant,")
