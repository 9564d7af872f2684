"""A pretrained model: its architecture, tokenizer and weights."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from flax import nnx

from ....errors import UserError
from ....workdir.buckets import copy_file
from ....workdir.files import checksum_of_files, write_json
from ..data.corpus import Batch
from ..decoder import Adapters
from ..lora import untrained_tokens
from .architectures import LAYOUTS, read_architecture
from .chat import ChatTemplate
from .export import FP8_CONFIG, frozen_part, has_its_own_base, write_adapter, write_model
from .folder import (
    CONFIG_FILE,
    GENERATION_FILE,
    NAMED_TEMPLATES,
    companion_files,
    locate,
    read_json,
    read_json_if_present,
    weight_files,
)
from .scoring import stored_loss
from .tokenizer import PretrainedTokenizer
from .weights import Weights


class Pretrained:
    """A model given by folder or by Hugging Face name. Its weights aren't touched until they are asked for."""

    def __init__(self, name: str, *, with_weights: bool = True) -> None:
        self.folder = locate(name, _check_loadable, with_weights=with_weights)
        self._name = str(self.folder.resolve()) if self.folder == Path(name).expanduser() else name
        self._config = read_json(self.folder / CONFIG_FILE)
        self.architecture = read_architecture(self._config, self.folder / CONFIG_FILE)
        self.weights = Weights(self.folder, LAYOUTS[self._config["model_type"]])
        self.tokenizer = PretrainedTokenizer(self.folder)
        self.chat = ChatTemplate(self.tokenizer)

    def digests(self) -> dict[str, str]:
        """Of every file that training or an export reads, by the names that a message should give them."""
        templates = set(self.folder.glob(NAMED_TEMPLATES))
        paths = {self.folder / CONFIG_FILE, *companion_files(self.folder), *weight_files(self.folder)} - templates
        return {"base model": checksum_of_files(paths), "base model's named templates": checksum_of_files(templates)}

    def check(self, abstract_params: nnx.State, export: str) -> None:
        """Refuses, before any training, weights that can't be loaded or can't be written as `export`."""
        _check_loadable(self._config, self.folder / CONFIG_FILE)
        if export == "fp8" and not self.weights.layout.kernels_transposed:
            raise UserError(
                "export=fp8 quantizes PyTorch's Linear layers, and GPT-2 has none. Use --config.export=bfloat16."
            )
        self.weights.check(abstract_params)

    def check_head_can_learn(self, learned_ids: Collection[int]) -> None:
        """Refuses to freeze a head that never learned a token that ends a reply, or that the template writes."""
        tokens = [token for token in self.chat.structural_ids() if token in learned_ids]
        head = self.weights.read(f"{self.architecture.head_name}.weight")
        if untrained := untrained_tokens(head, tokens):
            raise UserError(
                f"{self._name} was never trained to write {self.tokenizer.decode(untrained[:1])}, which this data "
                "teaches. LoRA leaves the head frozen, so the model couldn't learn to write it, or to stop. Start from "
                "the instruction-tuned model, or train every weight with --config.lora_rank=0."
            )

    def export(
        self, params: nnx.State, folder: Path, format: str = "float32", adapters: Adapters | None = None
    ) -> None:
        """Writes a complete model folder like the original, with `params` as its weights and any adapters merged."""
        folder.mkdir(exist_ok=True)
        write_model(self.weights, params, adapters, format, folder)
        self._write_tokenizer(folder)
        fields = [field for field in ("dtype", "torch_dtype") if field in self._config] or ["torch_dtype"]
        config = self._config | dict.fromkeys(fields, "float32" if format == "float32" else "bfloat16")
        write_json(folder / CONFIG_FILE, config | ({"quantization_config": FP8_CONFIG} if format == "fp8" else {}))

    def export_adapter(self, params: nnx.State, folder: Path, adapters: Adapters) -> None:
        """Writes the adapters with the tokenizer, and with their base if that is not the original."""
        base = self._name
        folder.mkdir(exist_ok=True)
        if has_its_own_base(params):
            self.export(frozen_part(params), folder / "base", "bfloat16")
            base = f"{folder.name}/base"
        write_adapter(self.weights, params, adapters, base, folder)
        self._write_tokenizer(folder)

    def loss_of_export(self, folder: Path, rows: Iterator[Batch]) -> float:
        return stored_loss(self.architecture, Weights(folder, self.weights.layout), rows)

    def _write_tokenizer(self, folder: Path) -> None:
        """Copies the original's files. generation_config.json gains every stop token, as servers go by it."""
        for path in companion_files(self.folder):
            copy_file(path, folder / path.relative_to(self.folder))
        if self.chat.stop_ids:
            ids = {name: self._config[name] for name in ("bos_token_id", "pad_token_id") if name in self._config}
            generation = read_json_if_present(self.folder / GENERATION_FILE) or ids
            write_json(folder / GENERATION_FILE, generation | {"eos_token_id": self.chat.stop_ids})


def _check_loadable(config: dict[str, Any], source: object) -> None:
    read_architecture(config, source)
    if config.get("quantization_config"):
        raise UserError(
            f"{source} has a quantization_config. Start from weights that aren't quantized: the original model, or "
            "a run's with export set to bfloat16 or float32."
        )
