"""gs:// workdirs, through the real clients (gcsfs and TensorStore), against a stand-in for the service on loopback."""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import shutil
import threading
import urllib.parse
from pathlib import PurePosixPath

import fsspec
import jax
import numpy as np
import pytest
from orbax.checkpoint._src.path import gcs_utils
from PIL import Image

from scaled_training.experiments import UserError, load_params
from scaled_training.experiments.training.loop import Progress
from scaled_training.experiments.workdir import buckets, checkpoints, files


class Objects(dict):
    """Each name's generation and bytes. It also notes the requests, and can forbid some methods.

    If `folders` is a set, the bucket has a hierarchical namespace: a folder stays when its last object has gone.
    """

    def __init__(self):
        self.requests, self.forbidden, self.folders = [], (), None


class Storage(http.server.BaseHTTPRequestHandler):
    """The part of the JSON API that they use, for one bucket. It can't append."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, _, rest = url.path.partition("/b/")[2].partition("/")
        name = query.get("name") or urllib.parse.unquote(rest.removeprefix("o").removeprefix("/"))
        with self.server.lock:
            self.server.objects.requests.append((self.command, name, query))
            if self.command in self.server.objects.forbidden:
                status, reply, headers = 403, {"error": {"message": "Access denied."}}, {}
            else:
                status, reply, headers = self.reply(name, query, body) if bucket == "bucket" else (404, {}, {})
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for header in {"Content-Length": str(len(reply)), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # A client may cancel what it reads ahead.
            self.wfile.write(reply)

    do_GET = do_POST = do_DELETE = answer

    def reply(self, name, query, body):
        objects = self.server.objects
        generation, data = objects.get(name, (0, None))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412 if generation or self.command == "POST" else 404, {}, {}
        if query.get("uploadType") == "resumable":
            name = urllib.parse.quote(json.loads(body)["name"], safe="")
            return 200, {}, {"Location": f"{self.server.url}/upload/storage/v1/b/bucket/o?name={name}"}
        if self.command == "POST":
            source, _, target = name.partition("/moveTo/o/")
            if target and source not in objects:
                return 404, {}, {}
            objects[target or name] = (next(self.server.generations), objects.pop(source)[1] if target else body)
            if objects.folders is not None:
                objects.folders.update(f"{folder}/" for folder in PurePosixPath(target or name).parents)
            return 200, self.describe(target or name), {}
        if not name:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter")), {}
        if data is None:
            return 404, {}, {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, self.describe(name), {}
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b"", {}
        headers = {"x-goog-generation": str(generation)}
        if "Range" not in self.headers:
            return 200, data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last) + 1 if last else None]
        return 206, part, headers | {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"}

    def describe(self, name):
        generation, data = self.server.objects[name]
        digest = base64.b64encode(hashlib.md5(data).digest()).decode()
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "md5Hash": digest,
        }

    def listing(self, prefix, delimiter):
        rests = [name.removeprefix(prefix) for name in sorted(self.server.objects) if name.startswith(prefix)]
        nested = [rest for rest in rests if delimiter and "/" in rest]
        folders = [name for name in self.server.objects.folders or () if name.startswith(prefix) and name != prefix]
        nested += [name.removeprefix(prefix) for name in folders if delimiter]
        return {
            "kind": "storage#objects",
            "items": [self.describe(prefix + rest) for rest in rests if rest not in nested],
            "prefixes": sorted({prefix + rest.split("/")[0] + "/" for rest in nested}),
        }

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def objects():
    """The bucket's contents. The clients are kept from looking for credentials, or for the kind of the bucket."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server, pytest.MonkeyPatch.context() as patch:
        server.objects, server.generations, server.lock = Objects(), itertools.count(1), threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        environment = {
            "STORAGE_EMULATOR_HOST": server.url,
            "TENSORSTORE_GCS_HTTP_URL": server.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCE_METADATA_ROOT": f"127.0.0.1:{server.server_port}",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        patch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
        assert fsspec.get_filesystem_class("gcs").__name__ == "GCSFileSystem"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.objects
        server.shutdown()


def download(objects, prefix, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, (_, data) in objects.items():
        if name.startswith(prefix):
            path = folder / name.removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    return folder


def test_a_run_in_a_bucket_resumes_past_damage(objects, tiny, finished, digits, tmp_path, command_line, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "scaled_training.experiments.workdir.plots.plot_run", lambda folder: (folder / "curves.png").touch()
    )
    url = "gs://bucket/run"
    tiny.run(url, num_epochs=2)
    objects["run/checkpoints/12/arrays/_METADATA"] = (1, b"{}")
    objects["run/checkpoints/.saving-15"] = objects["run/checkpoints/15/arrays/half"] = (1, b"")
    tiny.run(url, keep_checkpoints=2)
    assert not list(tmp_path.iterdir())

    copy = download(objects, "run/", tmp_path / "copy")
    tiny.assert_same_run(copy, finished)
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["18", "24", "damaged-12"]
    assert (len(list(copy.glob("events.*"))), (copy / "curves.png").exists()) == (2, True)
    jax.tree.map(np.testing.assert_array_equal, load_params(url), load_params(finished))
    Image.fromarray(digits["x_test"][1]).save("new.png")
    assert command_line(*tiny.flags(url), "--predict", "new.png")[0] == 0
    assert objects["run/predictions.csv"][1].splitlines()[1].startswith(b"new.png,1,")


def test_of_two_processes_the_earlier_stops_before_it_saves(objects, exporter, monkeypatch):
    take_means = Progress.take_means

    def overtaken(progress):
        objects["shared/.lock"] = (1, b"another")
        return take_means(progress)

    monkeypatch.setattr(Progress, "take_means", overtaken)
    with pytest.raises(UserError, match="Another process has taken over gs://bucket/shared"):
        exporter.run("gs://bucket/shared")
    assert not [name for name in objects if name.startswith("shared/checkpoints")]


def test_a_sweep_in_a_bucket(objects, exporter, tmp_path, command_line, no_plots):
    source = f"import runpy\nget_config = runpy.run_path({exporter.module.__file__!r})['get_config']\n"
    (tmp_path / "mine.py").write_text(source + "def sweep(add): add(seed=1)")
    flags = ["--config", tmp_path / "mine.py", "--workdir"]
    assert command_line(*flags, "gs://bucket/sweep")[0] == 0
    assert b",finished," in objects["sweep/sweep.csv"][1]
    assert objects["sweep/sweep.png"][1].startswith(b"\x89PNG")
    status, _, error = command_line(*flags, "gs://missing/sweep")
    assert (status, "Can't write to the workdir gs://missing/sweep" in error) == (2, True)


@pytest.fixture(scope="module")
def result_objects(objects, exporter_class, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("inputs"))
        patch.setattr("scaled_training.experiments.workdir.plots.plot_run", lambda _: None)
        exporter_class().run("gs://bucket/r1")
    return {name: entry for name, entry in objects.items() if name.startswith("r1/")}


@pytest.fixture
def r1(objects, result_objects, exporter, no_plots):
    """A finished run of `exporter`, in a bucket that holds nothing else."""
    objects.clear()
    objects.update(result_objects)
    objects.requests.clear()
    return "gs://bucket/r1"


def test_brackets_in_a_name_touch_no_other_run(objects, r1, result_objects, exporter, tmp_path):
    objects["r[1]/checkpoints/.saving-2"] = objects["r[1]/checkpoints/2/arrays/half"] = (1, b"")
    for epochs in (1, 2):
        exporter.run("gs://bucket/r[1]", num_epochs=epochs)
    assert {name: entry for name, entry in objects.items() if not name.startswith("r[1]/")} == result_objects
    assert {name.split("/")[2] for name in objects if name.startswith("r[1]/checkpoints/")} == {"4"}
    assert load_params("gs://bucket/r[1]")["w"] == 4


def test_the_empty_folders_of_a_hierarchical_namespace_are_no_checkpoints(objects, r1, exporter, monkeypatch, capsys):
    """An interrupted save leaves them, and so does each checkpoint that is deleted."""

    def interrupted(_):
        raise OSError("The connection was lost.")

    folders = {f"{folder}/" for name in objects for folder in PurePosixPath(name).parents}
    monkeypatch.setattr(objects, "folders", folders)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Could not save the checkpoint of step 4"):
        patch.setattr(checkpoints.Checkpoints, "_seal", interrupted)
        exporter.run(r1, num_epochs=2)
    assert "r1/checkpoints/4/arrays/" in objects.folders
    assert exporter.run(r1, num_epochs=2)["steps"] == 4
    assert (load_params(r1)["w"], "damaged" in capsys.readouterr().out) == (4, False)
    with pytest.raises(UserError, match="no checkpoint of step 2, only of 4"):
        load_params(r1, step=2)


def test_an_export_replaces_the_old_one_whole_or_not_at_all(objects, r1, exporter, tmp_path, monkeypatch):
    def cut_short(reader, writer, _):
        writer.write(reader.read(10))
        if "part-1" in str(reader):
            raise KeyboardInterrupt
        writer.write(reader.read())

    def half_written(path, data):
        with path.open("wb") as writer:
            writer.write(data[:10])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", cut_short)
        with pytest.raises(KeyboardInterrupt):
            exporter.run(r1, shards=2)
        patch.setattr(buckets._BucketPath, "write_bytes", half_written)
        with pytest.raises(KeyboardInterrupt):
            files.write_json(buckets.as_path(r1) / "summary.json", {"another": "summary"})
    assert exporter.result(download(objects, "r1/", tmp_path / "copy")) == (2, 1)
    exporter.run(r1, shards=2)
    assert exporter.result(download(objects, "r1/", tmp_path / "copy")) == (2, 2)
    objects["r1/model/README.md"] = (1, b"mine")
    with pytest.raises(UserError, match=r"r1/model/README\.md is not the run's own"):
        exporter.run(r1, shards=3)


def test_a_refusal_of_the_bucket_is_reported_at_the_start(objects, r1, exporter, command_line, monkeypatch):
    flags = ["--config", exporter.module.__file__, "--workdir", r1]
    monkeypatch.setattr(objects, "forbidden", ("POST", "DELETE"))
    status, printed, error = command_line(*flags, "--config.num_epochs=2")
    assert (status, printed, "Access denied" in error) == (2, "", True)
    assert command_line(*flags, "--predict", "x")[:2] == (0, "2\n")
    monkeypatch.setattr(objects, "forbidden", ("GET", "POST", "DELETE"))
    for more in ([], ["--predict", "x"], ["--workdir", "local", f"--config.init_from={r1}"]):
        status, _, error = command_line(*flags, *more)
        assert (status, "Access denied" in error) == (2, True)
    with pytest.raises(UserError, match="Access denied"):
        load_params(r1)


def test_predicting_fetches_no_export_and_stops_no_run(objects, r1, result_objects, exporter):
    assert exporter.predict(r1) == 2
    fetched = {name for _, name, query in objects.requests if query.get("alt") == "media"}
    needed = {"r1/.ledger/run.json", "r1/config.json", "r1/kept.txt", "r1/summary.json"}
    assert {name for name in fetched if "/checkpoints/" not in name} == needed
    assert objects["r1/.lock"] == result_objects["r1/.lock"]
