"""Reads a model's parameters from safetensors files."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from ....errors import UserError
from ...task import Unread
from .architectures import Layout
from .folder import CONFIG_FILE, weight_files

HEAD = "lm_head.weight"
_FLOAT_TYPES = {"F64": np.float32, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}  # as each is read
_STACKED = "layers"


class Stored(NamedTuple):
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]


class Weights:
    """The tensors in a model's folder, read one at a time. A `key` is a tensor's name without the family's prefix."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self.layout = folder, layout

    @functools.cached_property
    def stored(self) -> dict[str, Stored]:
        stored = {}
        for path in weight_files(self._folder):
            with _open(path) as file:
                names = file.keys()
                for name, header in zip(names, map(file.get_slice, names), strict=True):
                    entry = Stored(path, name, header.get_dtype(), tuple(header.get_shape()))
                    stored[name.removeprefix(self.layout.prefix)] = entry
        return stored

    def check(self, abstract_params: nnx.State) -> None:
        """Refuses a missing, unexpected, misshapen or quantized tensor, from the files' headers."""
        shapes = {}
        for path, variable in nnx.to_flat_state(nnx.filter_state(abstract_params, nnx.Not(nnx.LoRAParam))):
            shape = variable.shape[1:] if is_stacked(path) else variable.shape
            for key in keys_of(path, variable.shape):
                shapes[key] = shape[::-1] if self.is_transposed(path) else shape
        if HEAD in shapes:  # Then it can't stand in for the embedding.
            self._refuse_any([key for key in shapes if key not in self.stored], "lack")
        elif HEAD in self.stored:
            self._check_tied()
            shapes[HEAD] = shapes[self.layout.embedding]
        self._refuse_any([key for key in shapes if self._source(key) not in self.stored], "lack")
        extra = [key for key in self.stored if key not in shapes and not self.layout.constants.fullmatch(key)]
        self._refuse_any(extra, "also hold")
        for key, shape in shapes.items():
            file, name, stored_type, stored_shape = self.stored[self._source(key)]
            if stored_type not in _FLOAT_TYPES:
                raise UserError(f"{name} in {file} is stored as {stored_type}. Use weights that aren't quantized.")
            if stored_shape != shape:
                raise UserError(
                    f"{name} in {file} has shape {stored_shape}, but {CONFIG_FILE} implies {shape}. "
                    "Both must come from one model."
                )

    def unread(self, abstract_params: nnx.State) -> nnx.State:
        """The parameters, with nothing read yet. Adapters are left out."""

        def defer(path: Sequence[Any], variable: nnx.Variable) -> nnx.Variable:
            return variable.replace(Unread(variable.shape, functools.partial(self._parameter, path, variable.shape)))

        return nnx.map_state(defer, nnx.filter_state(abstract_params, nnx.Not(nnx.LoRAParam)))

    def load(self, abstract_params: nnx.State) -> nnx.State:
        """Checks the parameters, and reads them all as float32."""
        self.check(abstract_params)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf.read(), jnp.float32), self.unread(abstract_params))

    def read(self, key: str) -> np.ndarray:
        """A tensor as the file has it. One from an `fp8` export is multiplied by its scale."""
        stored = self.stored[self._source(key)]
        if stored.type == "F8_E4M3":
            return _read_fp8(stored).astype(np.float32) * self.read(f"{key}_scale").astype(np.float32)
        with _open(stored.path) as file:
            return file.get_tensor(stored.name)

    def is_transposed(self, path: Sequence[Any]) -> bool:
        return self.layout.kernels_transposed and path[-1] == "kernel"

    def _parameter(self, path: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
        keys = keys_of(path, shape)
        types = {_FLOAT_TYPES[self.stored[self._source(key)].type] for key in keys}
        parameter = np.empty(shape, types.pop() if len(types) == 1 else np.float32)
        for key, part in zip(keys, parameter if is_stacked(path) else [parameter], strict=True):
            part[...] = self.read(key).T if self.is_transposed(path) else self.read(key)
            if not np.isfinite(part).all():
                file, name, *_ = self.stored[self._source(key)]
                raise UserError(f"{name} in {file} holds NaN or infinity. Use weights from before the model diverged.")
        return parameter

    def _source(self, key: str) -> str:
        """A tied head and embedding are one tensor, which a file may hold under either name or both."""
        return HEAD if key == self.layout.embedding and key not in self.stored else key

    def _check_tied(self) -> None:
        if not np.array_equal(self.read(HEAD), self.read(self.layout.embedding), equal_nan=True):
            raise UserError(
                f"{CONFIG_FILE} in {self._folder} ties {HEAD} to {self.layout.embedding}, but they differ. "
                'If the head is separate, add "tie_word_embeddings": false to it.'
            )

    def _refuse_any(self, keys: list[str], verb: str) -> None:
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise UserError(
                f"The weights in {self._folder} don't fit its {CONFIG_FILE}: they {verb} {', '.join(keys[:3])}{more}. "
                "Both must come from one language model."
            )


def is_stacked(path: Sequence[Any]) -> bool:
    return path[0] == _STACKED


def key_of(path: Sequence[Any]) -> str:
    """`("h", 0, "mlp", "c_fc", "kernel")` is `h.0.mlp.c_fc.weight`."""
    *modules, leaf = path
    return ".".join([*map(str, modules), "bias" if leaf == "bias" else "weight"])


def keys_of(path: Sequence[Any], shape: tuple[int, ...]) -> list[str]:
    """A stacked parameter has a key for each layer."""
    if is_stacked(path):
        return [key_of([path[0], layer, *path[1:]]) for layer in range(shape[0])]
    return [key_of(path)]


def _read_fp8(stored: Stored) -> np.ndarray:
    """safetensors writes this type for NumPy, but doesn't read it."""
    with stored.path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[stored.name]["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        return np.frombuffer(file.read(end - start), jnp.float8_e4m3fn).reshape(stored.shape)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        # A memory map would count the file's pages towards the process's peak.
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Can't read {path}: {error}. It may be cut short, or be a Git LFS pointer. Download it again."
        ) from error
