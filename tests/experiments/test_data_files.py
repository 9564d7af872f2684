import gzip
import io
import re
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from scaled_training.experiments import UserError
from scaled_training.experiments.tasks.image.data import csv_files, images
from scaled_training.experiments.tasks.image.data.load import load_images

IDX_NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def assert_reads(path, digits, **options):
    data = load_images(str(path), images.Options(**options))
    for split, name in ((data.train, "train"), (data.test, "test")):
        np.testing.assert_array_equal(split.images, digits[f"x_{name}"][..., None], strict=True)
        np.testing.assert_array_equal(split.labels, digits[f"y_{name}"])
    assert (data.image_shape, data.num_classes, data.pixel_divisor) == ((8, 8, 1), 4, 255)


def refusal(path):
    with pytest.raises(UserError) as caught:
        load_images(str(path))
    return str(caught.value)


def test_the_bundled_digits_are_balanced_and_the_splits_share_none():
    data = load_images("mnist_5k")
    assert data.image_shape == (28, 28, 1)
    assert np.bincount(data.train.labels).tolist() == [400] * 10
    assert np.bincount(data.test.labels).tolist() == [100] * 10
    assert not {image.tobytes() for image in data.train.images} & {image.tobytes() for image in data.test.images}


def write_idx(folder, digits, pattern="{}", pack=bytes, rename=str):
    for key, name in IDX_NAMES.items():
        array, path = digits[key].astype(np.uint8), folder / pattern.format(rename(name), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()))


def dotted(name):
    return name.replace("-idx", ".idx")


@pytest.mark.parametrize(
    "copies",
    [
        pytest.param([("{}",)], id="plain"),
        pytest.param([("{}.gz", gzip.compress)], id="gzipped"),
        pytest.param([("{}.gz",)], id="unpacked-by-a-browser"),
        pytest.param([("{}", bytes, dotted), ("{1}/{1}",)], id="kaggle"),
        pytest.param([("MNIST/raw/{}",), ("MNIST/raw/{}.gz", gzip.compress)], id="torchvision"),
        pytest.param([("{}",), ("._{}", lambda _: b"junk"), ("__MACOSX/{}", lambda _: b"junk")], id="macos"),
    ],
)
def test_idx_layouts(tmp_path, digits, copies):
    for copy in copies:
        write_idx(tmp_path, digits, *copy)
    assert_reads(tmp_path, digits)


def test_two_idx_sets_in_one_folder_are_not_chosen_between(tmp_path, digits):
    write_idx(tmp_path, digits, "MNIST/raw/{}")
    write_idx(tmp_path, digits | {"x_train": 255 - digits["x_train"]}, "FashionMNIST/raw/{}")
    assert "hold different data" in refusal(tmp_path)


def flip_a_bit(data):
    return data[:200] + bytes([data[200] ^ 1]) + data[201:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:9], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0" * 64, "more than the 96"),
        (lambda data: gzip.compress(data)[:-100], "truncated"),
        (lambda data: gzip.compress(data[:-100]), "truncated"),
        (lambda data: flip_a_bit(gzip.compress(data)), "damaged"),
        (lambda data: b"<html>Not found</html>", "not an IDX file"),
        (lambda data: data[:4] + struct.pack(">I", 95) + data[8:-64], "95 images, but"),
        (lambda data: data[:4] + struct.pack(">3I", 96, 4, 16) + data[16:], "4x16x1"),
    ],
)
def test_a_bad_idx_file_is_named_with_the_cause(tmp_path, digits, change, cause):
    write_idx(tmp_path, digits)
    path = tmp_path / IDX_NAMES["x_train"]
    path.write_bytes(change(path.read_bytes()))
    message = refusal(tmp_path)
    assert str(path) in message
    assert cause in message


def test_a_missing_idx_file_is_named(tmp_path, digits):
    write_idx(tmp_path, digits)
    (tmp_path / IDX_NAMES["y_test"]).unlink()
    assert "no t10k-labels-idx1-ubyte" in refusal(tmp_path)


@pytest.mark.parametrize("container", ["idx", "idx.gz", "npz"])
@pytest.mark.parametrize(("count", "cause"), [(2**31, "limit of 8 GiB"), (2**20, "truncated")])
def test_a_header_that_claims_too_much_allocates_nothing(tmp_path, digits, container, count, cause):
    if container == "npz":
        np.savez(tmp_path / "data.npz", **{name: digits[name] for name in ("y_train", "x_test", "y_test")})
        with zipfile.ZipFile(tmp_path / "data.npz", "a") as archive, archive.open("x_train.npy", "w") as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "|u1", "fortran_order": False, "shape": (count, 784)}
            )
    else:
        write_idx(tmp_path, digits)
        pack = gzip.compress if container == "idx.gz" else bytes
        (tmp_path / IDX_NAMES["x_train"]).write_bytes(pack(struct.pack(">4I", 0x803, count, 28, 28)))
    tracemalloc.start()
    try:
        assert cause in refusal(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        pytest.param(lambda x: x, lambda y: y[:, None], id="label-column"),
        pytest.param(lambda x: x.reshape(-1, 64), lambda y: np.eye(4)[y], id="flat-and-one-hot"),
        pytest.param(lambda x: x[:, None].astype(np.float64), lambda y: y.astype(np.float32), id="channels-first"),
        pytest.param(lambda x: np.asfortranarray(x.astype(">i4")), lambda y: y, id="fortran-big-endian"),
    ],
)
def test_npz_layouts(tmp_path, digits, x, y):
    np.savez_compressed(tmp_path / "data.npz", **{k: (x if k[0] == "x" else y)(v) for k, v in digits.items()})
    assert_reads(tmp_path / "data.npz", digits)


@pytest.mark.parametrize(("factor", "top"), [(1 / 255, 1), (1 / 100, 2.55), (257.0, 1), (0.999, 1)])
def test_pixels_reach_the_model_at_a_trainable_scale(tmp_path, digits, factor, top):
    np.savez(tmp_path / "data.npz", **{k: v * factor if k[0] == "x" else v for k, v in digits.items()})
    data = load_images(str(tmp_path / "data.npz"))
    assert data.train.images.max() / data.pixel_divisor == pytest.approx(top, rel=0.02)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d | {"y_train": np.array([Trap()] * 96)}, "(y_train) holds pickled"),
        (lambda d: {k: v for k, v in d.items() if k != "y_test"}, "no array y_test"),
        (lambda d: d | {"x_test": d["x_test"] / 255}, "one scale"),
        (lambda d: d | {"x_test": d["x_test"] * np.nan}, "NaN"),
        (lambda d: d | {"y_test": d["y_test"] + 1}, "has the label 4"),
        (lambda d: d | {"y_train": d["y_train"] - 1}, "example 1 is -1"),
        (lambda d: d | {"y_train": d["y_train"] / 2}, "example 2 is 0.5"),
        (lambda d: d | {"y_train": d["y_train"] * 10**9}, "from 0 to 99,999"),
        (lambda d: d | {"x_test": d["y_test"], "y_test": d["x_test"]}, "swapped"),
        (lambda d: d | {"x_test": d["x_test"][:0]}, "no examples"),
    ],
)
def test_a_bad_npz_file_is_named_with_the_cause(tmp_path, digits, change, cause):
    np.savez(tmp_path / "data.npz", **change(digits))
    message = refusal(tmp_path / "data.npz")
    assert "data.npz" in message
    assert cause in message


@pytest.mark.parametrize("change", [lambda data: data[:-40], flip_a_bit])
def test_a_damaged_npz_file(tmp_path, digits, change):
    buffer = io.BytesIO()
    np.savez(buffer, **digits)
    (tmp_path / "data.npz").write_bytes(change(buffer.getvalue()))
    assert "data.npz is truncated, damaged" in refusal(tmp_path)


HEADER = ["label", *(f"pixel{i}" for i in range(64))]


def text(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


@pytest.fixture(scope="module")
def digits(digits):
    """With a blank last pixel, as in MNIST, by which a file without a header shows that its labels come first."""
    corner = np.arange(64).reshape(8, 8) < 63
    return {name: array * corner if name[0] == "x" else array for name, array in digits.items()}


def write_csv(folder, digits, save, name="{}.csv"):
    for split in ("train", "test"):
        contents = save(np.column_stack([digits[f"y_{split}"], digits[f"x_{split}"].reshape(-1, 64)]).tolist())
        path = folder / name.format(split)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def each(rows, spell):
    return [[spell(cell) for cell in row] for row in rows]


CSV_FORMS = {
    "bare": text,
    "header": lambda rows: text([HEADER, *rows]),
    "numbered-header": lambda rows: text([["label", *range(64)], *rows]),
    "repeated-header": lambda rows: text([HEADER, *rows[:5], HEADER, *rows[5:]]),
    "excel": lambda rows: text([["sep=", ""], HEADER, *rows, [""] * 65], ";", "\r\n").encode("utf-8-sig"),
    "bom-without-header": lambda rows: text(rows).encode("utf-8-sig"),
    "utf-16-tabs": lambda rows: text([HEADER, *rows], "\t").encode("utf-16"),
    "latin-1-header": lambda rows: text([["étiquette", *HEADER[1:]], *rows]).encode("latin-1"),
    "title-and-blank-rows": lambda rows: text([["My digits 2024"], [], HEADER, *rows[:3], [], *rows[3:], []]),
    "old-mac": lambda rows: text(rows, end="\r"),
    "no-last-newline": lambda rows: text(rows).rstrip(),
    "trailing-commas": lambda rows: text(rows, end=",,\n"),
    "padded": lambda rows: text(each(rows, " {:3} ".format)),
    "quoted": lambda rows: text(each([HEADER, *rows], '"{}"'.format), ", "),
    "savetxt": lambda rows: text(each(rows, "{:.18e}".format), " "),
    "decimal-commas": lambda rows: text(each(rows, "{},0".format), ";"),
    "pandas-index": lambda rows: text([["", *HEADER], *([i, *row] for i, row in enumerate(rows))]),
    "named-label-last": lambda rows: text([*row[1:], row[0]] for row in [HEADER, *rows]),
    "columns-sorted-by-name": lambda rows: text(np.array([HEADER, *rows])[:, np.argsort(HEADER)]),
    "notes-column": lambda rows: text([[*HEADER, "notes"], *([*row, "odd" * (row[0] % 2)] for row in rows)]),
    "id-and-class": lambda rows: text([["ImageId", "Class", *HEADER[1:]], *([i, *r] for i, r in enumerate(rows))]),
    "pandas-index-and-unnumbered-pixels": lambda rows: text(
        [["", "label", *("p" * n for n in range(1, 65))], *([i, *row] for i, row in enumerate(rows))]
    ),
    "single-quotes-and-odd-spaces": lambda rows: text(each(rows, "\xa0'{}' ".format), ",\t"),
    "gzipped": lambda rows: gzip.compress(text(rows).encode()),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_csv_as_people_save_it(tmp_path, digits, form, monkeypatch):
    monkeypatch.setattr(csv_files, "_CHUNK_VALUES", 650)
    write_csv(tmp_path, digits, CSV_FORMS[form])
    assert_reads(tmp_path, digits)


@pytest.mark.parametrize("name", ["mnist_{}.csv", "latest-{}.CSV", "{}/data.csv", "archive/{}.tsv"])
def test_csv_file_names(tmp_path, digits, name):
    write_csv(tmp_path, digits, text, name)
    assert_reads(tmp_path, digits)


def test_fractional_pixels_in_a_csv_file_are_not_rounded(tmp_path, digits):
    write_csv(tmp_path, digits, lambda rows: text([row[0], *(pixel / 256 for pixel in row[1:])] for row in rows))
    np.testing.assert_array_equal(load_images(str(tmp_path)).train.images[..., 0], digits["x_train"] / 256)


@pytest.mark.parametrize(
    ("delimiter", "spell"),
    [(",", '"{:,}"'.format), ("\t", "{:,}".format), (";", lambda pixel: f"{pixel:,}".replace(",", "."))],
    ids=["quoted-commas", "tabs", "points"],
)
def test_thousands_separators_are_not_taken_for_decimal_marks(tmp_path, digits, delimiter, spell):
    write_csv(tmp_path, digits, lambda rows: text(([r[0], *(spell(257 * p) for p in r[1:])] for r in rows), delimiter))
    assert re.search(r"train.csv, line 1, column 2: .* could mark decimals or thousands", refusal(tmp_path))


@pytest.mark.parametrize(("delimiter", "mark", "offset"), [(",", ".", 1), (";", ",", 0), ("\t", ".", 0)])
def test_three_decimals_are_read_where_they_cannot_be_thousands(tmp_path, digits, delimiter, mark, offset):
    def save(rows):
        spelled = ([row[0], *(f"{pixel / 8 + offset:.3f}".replace(".", mark) for pixel in row[1:])] for row in rows)
        return text(spelled, delimiter)

    write_csv(tmp_path, digits, save)
    data = load_images(str(tmp_path), images.Options(label_column=1))
    np.testing.assert_array_equal(data.train.images[..., 0], digits["x_train"] / 8 + offset)


def with_cell(rows, row, column, value):
    rows[row][column] = value
    return text(rows)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda rows: text(rows)[:-100], "line 96: "),
        (lambda rows: with_cell(rows, 7, 3, ""), "line 8, column 4: an empty cell"),
        (lambda rows: with_cell(rows, 7, 3, "nan"), "line 8, column 4: 'nan'"),
        (lambda rows: with_cell(rows, 0, 0, "#REF!"), "line 1, column 1: '#REF!'"),
        (lambda rows: text([rows[0][:1], *rows[1:]]), "line 1 is a single number"),
        (lambda rows: text([*rows, ["Total", 5]]), "line 97: its width is 2"),
        (lambda rows: text(row[1:] for row in rows), "63 pixels"),
        (lambda rows: text([0, *row[2:], row[0]] for row in rows), "label_column"),
        (lambda rows: text([range(65), *rows]), "could be a header or an image"),
        (lambda rows: text([[0, *range(64)], *rows]), "could be a header or an image"),
        (lambda rows: text([[*range(64), 0], *rows]), "could be a header or an image"),
        (lambda rows: text([["", *range(64), 0], *([9, *row] for row in rows)]), "could be a header or an image"),
        (lambda rows: text([["ImageId", *HEADER[1:]], *([i, *r[1:]] for i, r in enumerate(rows))]), "label_column"),
        (lambda rows: text([i, *row[1:]] for i, row in enumerate(rows)), "label_column"),
        (lambda rows: text([["writer_id", "kind", *HEADER[1:]], *([r[0], "cat", *r[1:]] for r in rows)]), "(kind)"),
        (lambda rows: text([["label", "class", *HEADER[1:]], *([1, *row] for row in rows)]), "2 (class)"),
        (lambda rows: text([*rows[:5], [*rows[5], 7], *rows[6:]]), "line 6: its width is 66"),
        (lambda rows: text([*rows, np.sum(rows, axis=0)]), "the total of the others"),
        (lambda rows: text([HEADER]), "does not start with images"),
        (lambda rows: "", "does not start with images"),
    ],
)
def test_a_bad_csv_file_is_named_with_the_cause(tmp_path, digits, save, cause):
    write_csv(tmp_path, digits, save)
    message = refusal(tmp_path)
    assert "train.csv" in message
    assert cause in message


def test_label_column_settles_which_column_holds_the_labels(tmp_path, digits):
    write_csv(tmp_path, digits, lambda rows: text([["Fold", "Kind", *HEADER[1:]], *([r[1] % 3, *r] for r in rows)]))
    assert re.search(r"1 \(fold\), 2 \(kind\).*label_column", refusal(tmp_path))
    assert_reads(tmp_path, digits, label_column="Kind")
    assert_reads(tmp_path, digits, label_column=2)
    with pytest.raises(UserError, match="no column Sort"):
        assert_reads(tmp_path, digits, label_column="Sort")
    write_csv(tmp_path, digits, lambda rows: text([*row[1:], row[0]] for row in rows))
    assert_reads(tmp_path, digits, label_column="65")


@pytest.mark.parametrize("header", ["", ",".join(f"V{number}" for number in range(65))])
@pytest.mark.parametrize("background", [1, 4, 256], ids=["dark corner", "a corner like labels", "noise"])
def test_labels_at_the_end_of_unnamed_columns_are_asked_about(tmp_path, digits, header, background):
    moved = {name: array.copy() for name, array in digits.items()}
    for split in ("train", "test"):
        moved[f"x_{split}"][:, 0] = moved[f"x_{split}"][:, 0].astype(int) % background
        table = np.column_stack([moved[f"x_{split}"].reshape(-1, 64), moved[f"y_{split}"]])
        np.savetxt(tmp_path / f"{split}.csv", table, "%d", ",", header=header, comments="")
    assert re.search("in column 1 or in column 65.*label_column", refusal(tmp_path))
    assert_reads(tmp_path, moved, label_column=65)


@pytest.mark.parametrize("labels", [[-1, 1, -1, 1], [-1, 0, 1, 2]], ids=["signs", "unlabelled"])
def test_so_are_negative_labels_at_the_end(tmp_path, digits, labels):
    write_csv(tmp_path, digits, lambda rows: text([row[1] % 4, *row[2:], labels[row[0]]] for row in rows))
    assert re.search("in column 1 or in column 65.*label_column", refusal(tmp_path))


def test_labels_that_pandas_saved_as_its_index_can_be_named(tmp_path, digits):
    write_csv(tmp_path, digits, lambda rows: text([["", *HEADER[1:]], *rows]))
    assert re.search(r"columns 1 \(\), 2 \(pixel0\).*label_column", refusal(tmp_path))
    assert_reads(tmp_path, digits, label_column=1)


def test_a_validation_file_is_the_test_set_or_is_reported(tmp_path, digits, capsys):
    for split, name in (("train", "train"), ("test", "dev")):
        table = np.column_stack([digits[f"y_{split}"], digits[f"x_{split}"].reshape(-1, 64)])
        np.savetxt(tmp_path / f"{name}.csv", table, "%d", ",")
    assert_reads(tmp_path, digits)
    (tmp_path / "dev.csv").rename(tmp_path / "test.csv")
    (tmp_path / "val.csv").write_text("1,2,3,4,5")
    assert_reads(tmp_path, digits)
    np.savez(tmp_path / "all.npz", **digits, x_val=digits["x_test"])
    assert_reads(tmp_path / "all.npz", digits)
    assert re.search(r"(?s)Skipped 1 file .*val\.csv.*all\.npz: x_val", capsys.readouterr().out)


def test_an_image_that_is_a_ramp_is_no_header(tmp_path, digits):
    ramp = digits | {
        name: np.concatenate([[first], digits[name]])
        for name, first in (("y_test", 3), ("x_test", np.arange(64, dtype=np.uint8).reshape(8, 8)))
    }
    write_csv(tmp_path, ramp, text)
    assert_reads(tmp_path, ramp, label_column=1)


def test_csv_stops_at_the_size_limit(tmp_path, digits, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    write_csv(tmp_path, digits, text)
    assert "over the limit" in refusal(tmp_path)


def test_two_training_files_are_not_chosen_between(tmp_path, digits):
    write_csv(tmp_path, digits, text)
    write_csv(tmp_path, digits, text, "{}_small.csv")
    assert "exactly one CSV file with 'train'" in refusal(tmp_path)
