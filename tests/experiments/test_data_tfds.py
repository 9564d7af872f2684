import functools
import gzip
import hashlib
import http.server
import io
import shutil
import socket
import struct
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from scaled_training.experiments import UserError
from scaled_training.experiments.tasks.image.data.load import load_images
from scaled_training.experiments.tasks.readers import download


@pytest.fixture(autouse=True)
def loopback_only(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve, refused = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            refused.append(host)
            raise socket.gaierror(host)
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not refused


@pytest.fixture
def mirror(tmp_path, digits, monkeypatch):
    """Writes four IDX files, and returns a function that registers them with TFDS as being on a local port."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    for key, array in digits.items():
        name = f"{'train' if 'train' in key else 't10k'}-{'images-idx3' if key[0] == 'x' else 'labels-idx1'}-ubyte.gz"
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))

    def register(port):
        rows = [
            f"http://127.0.0.1:{port}/{p.name}\t{p.stat().st_size}\t{hashlib.sha256(p.read_bytes()).hexdigest()}\t{p.name}"
            for p in folder.iterdir()
        ]
        (tmp_path / "checksums.tsv").write_text("\n".join(rows))
        monkeypatch.setitem(download._REGISTERS, "mnist", str(tmp_path / "checksums.tsv"))
        return folder

    return register


@pytest.fixture
def server(tmp_path):
    class Counted(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            self.server.answered.release()

    handler = functools.partial(Counted, directory=tmp_path / "mirror")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.answered = threading.Semaphore(0)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "files"), [("mnist", 4), ("fashion_mnist", 4), ("tiny_shakespeare", 1)])
def test_tfds_registers_a_checksum_for_each_file(name, files):
    assert [len(info.checksum) for info in download._registered_files(name).values()] == [64] * files


def test_a_download_is_cached(mirror, server, digits):
    mirror(server.server_port)
    first = load_images("mnist")
    np.testing.assert_array_equal(first.train.images[..., 0], digits["x_train"])
    np.testing.assert_array_equal(first.test.labels, digits["y_test"])
    server.shutdown()
    server.server_close()
    assert load_images("mnist").fingerprint() == first.fingerprint()


def test_files_placed_by_hand_load_offline_and_quietly(mirror, free_port, tmp_path, digits, capsys, monkeypatch):
    shutil.copytree(mirror(free_port), tmp_path / "tfds" / "downloads" / "manual" / "mnist")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    np.testing.assert_array_equal(load_images("mnist").train.labels, digits["y_train"])
    assert capsys.readouterr().err == ""


def test_a_download_with_the_wrong_checksum_is_refused(mirror, server):
    (mirror(server.server_port) / "t10k-labels-idx1-ubyte.gz").write_bytes(b"<html>Please sign in</html>")
    with pytest.raises(UserError, match=r"t10k-labels.*wrong checksum"):
        load_images("mnist")
    # The probe and four files. A download that found the server gone would hold up the exit for minutes.
    assert all(server.answered.acquire(timeout=30) for _ in range(5))


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_offline_names_the_two_other_ways(mirror, monkeypatch, listening):
    monkeypatch.setattr(download, "PROBE_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        mirror(port.getsockname()[1])
        with pytest.raises(UserError, match=r"(?s)offline.*dataset=FOLDER.*dataset=mnist_5k"):
            load_images("mnist")


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


@pytest.fixture
def prepared(tmp_path, digits):
    """A colour data set, in the files that `tfds build --file_format=array_record` writes."""
    folder = tmp_path / "tfds" / "patterns" / "1.10.0"
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(shape=(8, 8, 3)), "label": tfds.features.ClassLabel(num_classes=4)}
    )
    folder.mkdir(parents=True)
    adapter = tfds.core.file_adapters.ArrayRecordFileAdapter
    splits = []
    for split in ("train", "validation"):
        x, y = (digits[f"{kind}_{split.replace('validation', 'test')}"] for kind in "xy")
        examples = [{"image": png(np.stack([a, a.T, 255 - a], -1)), "label": b} for a, b in zip(x, y, strict=True)]
        path = folder / f"patterns-{split}.array_record-00000-of-00001"
        adapter.write_examples(path, enumerate(map(features.serialize_example, examples)))
        splits.append(tfds.core.SplitInfo(split, shard_lengths=[len(y)], num_bytes=path.stat().st_size))
    identity = tfds.core.DatasetIdentity("patterns", tfds.core.Version("1.10.0"), str(folder), "patterns")
    info = tfds.core.DatasetInfo(builder=identity, features=features, supervised_keys=("image", "label"))
    info.set_file_format("array_record")
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(folder)
    return folder


def test_a_prepared_set_by_name_or_folder(prepared, digits):
    (prepared.parent / "1.9.0").mkdir()
    (prepared.parent / "1.9.0" / "dataset_info.json").write_text("{}")
    for dataset in ("patterns", "patterns:1.10.0", str(prepared)):
        data = load_images(dataset)
        assert (data.image_shape, data.num_classes) == ((8, 8, 3), 4)
        np.testing.assert_array_equal(data.train.images[..., 0], digits["x_train"])
        np.testing.assert_array_equal(data.test.images[..., 2], 255 - digits["x_test"])
        np.testing.assert_array_equal(data.test.labels, digits["y_test"])


def test_a_truncated_prepared_set(prepared):
    shard = next(prepared.glob("*-train.array_record*"))
    shard.write_bytes(shard.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"1\.10\.0 is truncated or damaged"):
        load_images("patterns")


def test_an_unknown_name_is_not_looked_up_online():
    with pytest.raises(UserError, match="Did you mean fashion_mnist"):
        load_images("fashion-mnist")
