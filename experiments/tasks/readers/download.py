"""Downloads through tensorflow-datasets, which knows the files' checksums and keeps a cache."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import requests

from ...errors import UserError

PROBE_SECONDS = 5

# Where TFDS registers the addresses and checksums of each data set's files.
_REGISTERS = {
    "mnist": "url_checksums/mnist.txt",
    "fashion_mnist": "url_checksums/fashion_mnist.txt",
    "tiny_shakespeare": "datasets/tiny_shakespeare/checksums.tsv",
}


def data_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def download(name: str, advice: str) -> dict[str, Path]:
    """A data set's files by their names, fetched unless they are cached. `advice` ends any error message."""
    import tensorflow_datasets as tfds  # Slow to import, and most runs don't need it.

    registered = _registered_files(name)
    downloads = data_dir() / "downloads"
    manual = downloads / "manual" / name
    fetching = False
    for url, info in registered.items():
        cached = tfds.download.resource.get_dl_fname(url, info.checksum)
        if not any(path.exists() for path in (downloads / name / cached, downloads / cached, manual / info.filename)):
            if problem := _probe(url):
                raise UserError(f"Can't download {name}: {problem}. Is this machine offline?\n{advice}")
            fetching = True
            break
    # TFDS would draw its bars for cached files too, with their bytes labelled MiB.
    tfds.display_progress_bar(fetching and sys.stderr.isatty())
    try:
        manager = tfds.download.DownloadManager(
            download_dir=downloads, manual_dir=manual, url_infos=registered, dataset_name=name
        )
        paths = manager.download({info.filename: url for url, info in registered.items()})
    except (OSError, tfds.download.DownloadError, tfds.download.download_manager.NonMatchingChecksumError) as error:
        cause = str(error).partition("\n")[0].rstrip(":.")
        raise UserError(f"Can't download {name}: {cause}.\n{advice}") from error
    return {filename: Path(path) for filename, path in paths.items()}


def _registered_files(name: str) -> dict[str, Any]:
    import tensorflow_datasets as tfds

    return tfds.download.checksums.load_url_infos(tfds.core.tfds_path(_REGISTERS[name]))


def _probe(url: str) -> str | None:
    """Why the server can't be reached, if it can't. TFDS itself sets no time-out, and retries for minutes."""
    problems: list[str | None] = []

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=PROBE_SECONDS) as response:
                problems.append(None if response.ok else f"{url} answered {response.status_code} {response.reason}")
        except requests.RequestException as error:
            problems.append(f"no connection to {url} ({type(error).__name__})")

    # In a thread, because the time-out of requests doesn't cover looking the name up.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PROBE_SECONDS)
    return problems[0] if problems else f"no answer from {url} in {PROBE_SECONDS} seconds"
