"""A pretrained model: its architecture, tokenizer and weights."""

import functools
from pathlib import Path
from typing import Any

from flax import nnx

from ....errors import UserError
from ....workdir.files import checksum_of_files, replacing, write_json
from ..decoder import Adapters
from .architectures import LAYOUTS, read_architecture
from .bpe import PretrainedTokenizer
from .chat import ChatTemplate
from .export import FP8_CONFIG, write_adapter, write_model
from .folder import COMPANION_FILES, CONFIG_FILE, locate, read_json
from .weights import Weights


class Pretrained:
    """A model given by folder or by Hugging Face name. Its weights aren't touched until they are asked for."""

    def __init__(self, name: str) -> None:
        self.folder = locate(name, _check_loadable)
        self._name = str(self.folder.resolve()) if self.folder == Path(name).expanduser() else name
        self._config = read_json(self.folder / CONFIG_FILE)
        self.architecture = read_architecture(self._config, self.folder / CONFIG_FILE)
        self.weights = Weights(self.folder, LAYOUTS[self._config["model_type"]])
        self.tokenizer = PretrainedTokenizer(self.folder)

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.folder, self.tokenizer)

    def fingerprint(self) -> str:
        """A digest of every file that training or an export reads."""
        paths = {self.folder / name for name in (CONFIG_FILE, *COMPANION_FILES)}
        paths |= {tensor.path for tensor in self.weights.stored.values()}
        return checksum_of_files(path for path in paths if path.exists())

    def check(self, abstract_params: nnx.State, export: str) -> None:
        """Refuses, before any training, weights that can't be loaded or can't be written as `export`."""
        _check_loadable(self._config, self.folder / CONFIG_FILE)
        if export == "fp8" and not self.weights.layout.kernels_transposed:
            raise UserError(
                "export=fp8 quantizes PyTorch's Linear layers, and GPT-2 has none. Use --config.export=bfloat16."
            )
        self.weights.check(abstract_params)

    def export(
        self, params: nnx.State, folder: Path, format: str = "float32", adapters: Adapters | None = None
    ) -> None:
        """Writes a complete model folder like the original, with `params` as its weights and any adapters merged."""
        folder.mkdir(exist_ok=True)
        write_model(self.weights, params, adapters, format, folder)
        for name in COMPANION_FILES:
            if (self.folder / name).exists():
                with replacing(folder / name) as partial:
                    partial.write_bytes((self.folder / name).read_bytes())
        fields = [field for field in ("dtype", "torch_dtype") if field in self._config] or ["torch_dtype"]
        config = self._config | dict.fromkeys(fields, "float32" if format == "float32" else "bfloat16")
        write_json(folder / CONFIG_FILE, config | ({"quantization_config": FP8_CONFIG} if format == "fp8" else {}))

    def export_adapter(self, params: nnx.State, folder: Path, adapters: Adapters) -> None:
        write_adapter(self.weights, params, adapters, self._name, folder)


def _check_loadable(config: dict[str, Any], source: object) -> None:
    read_architecture(config, source)
    if config.get("quantization_config"):
        raise UserError(
            f"{source} has a quantization_config. Start from weights that aren't quantized: the original model, or "
            "a run's with export set to bfloat16 or float32."
        )
