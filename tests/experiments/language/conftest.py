"""Tiny models in Hugging Face's layout, each with a NumPy forward pass as the oracle, and helpers for data."""

import json
import random
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from scaled_training.experiments import load_config
from scaled_training.experiments.tasks.language.task import LanguageTask

# Byte-level BPE spells a space as Ġ and a line break as Ċ.
MERGES = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("a", "t"), ("Ġ", "c"), ("Ġc", "at"), ("Ġ", "Ġ")]
BYTE_SYMBOLS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
VOCABULARY = {token: i for i, token in enumerate([*BYTE_SYMBOLS, *map("".join, MERGES), "<|endoftext|>"])}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


class TinyModel:
    """Edit `config`, `tensors` and the tokenizer's `settings`, then `write()` the folder."""

    vocabulary = VOCABULARY
    post_processor = None
    added = ()  # Pairs of an added token and whether it is special. They have no embeddings.

    def start_with(self, token, id):
        start = {"SpecialToken": {"id": token, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        self.post_processor = {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
        }

    def write(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(self.tensors, self.folder / "model.safetensors")
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        tokenizer = {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": content, "special": special, **flags}
                for id, (content, special) in enumerate([("<|endoftext|>", True), *self.added], len(VOCABULARY) - 1)
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "post_processor": self.post_processor,
            "model": {"type": "BPE", "vocab": VOCABULARY, "merges": [" ".join(pair) for pair in MERGES]},
        }
        (self.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (self.folder / "config.json").write_text(json.dumps(self.config))
        (self.folder / "tokenizer_config.json").write_text(json.dumps(self.settings))
        return str(self.folder)

    def losses(self, tokens, tensors=None):
        """The cross-entropy of each token after the first."""
        logits = self.logits(tokens[:-1], tensors)
        return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), tokens[1:]]

    def loss(self, rows, tensors=None):
        return float(np.concatenate([self.losses(row, tensors) for row in rows]).mean())


def attend(query, key, value):
    weights = np.tril(np.exp(query @ key.T / np.sqrt(query.shape[1])))
    return weights / weights.sum(1, keepdims=True) @ value


class TinyGPT2(TinyModel):
    def __init__(self, folder, features=16, num_layers=1):
        self.folder, self.settings = folder, {}
        self.config = {
            "model_type": "gpt2",
            "n_embd": features,
            "n_head": 2,
            "n_layer": num_layers,
            "n_positions": 16,
            "vocab_size": len(VOCABULARY),
        }
        shapes = {"wte.weight": (len(VOCABULARY), features), "wpe.weight": (16, features)}
        layers = {"ln_f": (features,)}
        for i in range(num_layers):
            layers |= {
                f"h.{i}.ln_1": (features,),
                f"h.{i}.attn.c_attn": (features, 3 * features),
                f"h.{i}.attn.c_proj": (features, features),
                f"h.{i}.ln_2": (features,),
                f"h.{i}.mlp.c_fc": (features, 4 * features),
                f"h.{i}.mlp.c_proj": (4 * features, features),
            }
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        rng = np.random.default_rng(0)
        self.tensors = {
            f"transformer.{name}": rng.normal("ln_" in name and "weight" in name, 0.2, shape).astype(np.float32)
            for name, shape in shapes.items()
        }
        self.tensors["transformer.h.0.attn.bias"] = np.tri(16, dtype=np.float32)[None, None]

    def logits(self, tokens, tensors=None):
        """Float64 logits for one sequence."""
        tensors = {k.removeprefix("transformer."): v.astype(np.float64) for k, v in (tensors or self.tensors).items()}

        def norm(x, name):
            normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            return normalized * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

        def affine(x, name):
            return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

        x = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
        for block in (f"h.{i}" for i in range(self.config["n_layer"])):
            parts = np.hsplit(affine(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3)
            heads = map(attend, *(np.hsplit(part, self.config["n_head"]) for part in parts))
            x = x + affine(np.hstack(list(heads)), f"{block}.attn.c_proj")
            h = affine(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
            x = x + affine(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), f"{block}.mlp.c_proj")
        return norm(x, "ln_f") @ tensors.get("lm_head.weight", tensors.get("wte.weight")).T


class TinyLlama(TinyModel):
    """Four heads of 8 features share two keys and values, in a stream of 16."""

    def __init__(self, folder, family="llama", **fields):
        self.folder = folder
        self.settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
        sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "vocab_size": len(VOCABULARY)}
        counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        self.config = {"model_type": family, "max_position_embeddings": 64, **sizes, **counts, **fields}
        shapes = {"model.embed_tokens.weight": (len(VOCABULARY), 16), "model.norm.weight": (16,)}
        if not fields.get("tie_word_embeddings"):
            shapes["lm_head.weight"] = (len(VOCABULARY), 16)
        attention = {"q_proj": (32, 16), "k_proj": (16, 16), "v_proj": (16, 16), "o_proj": (16, 32)}
        mlp = {"gate_proj": (24, 16), "up_proj": (24, 16), "down_proj": (16, 24)}
        biased = [*list(attention)[: 3 * (family == "qwen2") + 4 * fields.get("attention_bias", False)]]
        biased += list(mlp) * fields.get("mlp_bias", False)
        attention |= {"q_norm": (8,), "k_norm": (8,)} if family == "qwen3" else {}
        norms = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
        for layer in ("model.layers.0", "model.layers.1"):
            for module, parts in {f"{layer}.self_attn": attention, f"{layer}.mlp": mlp, layer: norms}.items():
                shapes |= {f"{module}.{name}.weight": shape for name, shape in parts.items()}
                shapes |= {f"{module}.{name}.bias": shape[:1] for name, shape in parts.items() if name in biased}
        rng = np.random.default_rng(0)
        self.tensors = {
            name: rng.normal("norm" in name, 0.2, shape).astype(np.float32) for name, shape in shapes.items()
        }
        self.frequencies, self.gain = fields.get("rope_theta", 1e4) ** -(np.arange(4) / 4), 1

    def logits(self, tokens, tensors=None):
        """Float64 logits for one sequence."""
        tensors = {k.removeprefix("model."): v.astype(np.float64) for k, v in (tensors or self.tensors).items()}

        def norm(x, name):
            if f"{name}.weight" not in tensors:
                return x
            return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

        def affine(x, name):
            return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

        def turn(x):
            turned = (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * np.outer(np.arange(len(x)), self.frequencies))
            return self.gain * np.hstack([turned.real, turned.imag])

        x = tensors["embed_tokens.weight"][tokens]
        for layer in ("layers.0", "layers.1"):
            h, attention = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
            q, k, v = (affine(h, f"{attention}.{n}_proj").reshape(len(x), -1, 8).swapaxes(0, 1) for n in "qkv")
            q, k = norm(q, f"{attention}.q_norm"), norm(k, f"{attention}.k_norm")
            heads = [attend(turn(q[head]), turn(k[head // 2]), v[head // 2]) for head in range(4)]
            x = x + affine(np.hstack(heads), f"{attention}.o_proj")
            h = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = affine(h, f"{layer}.mlp.gate_proj"), affine(h, f"{layer}.mlp.up_proj")
            x = x + affine(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        return norm(x, "norm") @ tensors.get("lm_head.weight", tensors["embed_tokens.weight"]).T


@pytest.fixture(scope="session")
def make_llama():
    return TinyLlama


@pytest.fixture
def llama(tmp_path):
    return TinyLlama(tmp_path / "llama")


@pytest.fixture
def lines_file(tmp_path):
    def save(records, name="data.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return str(tmp_path / name)

    return save


@pytest.fixture
def preview(llama, lines_file, tmp_path):
    """The examples of some records, or of a dataset's name, with the end token as a dollar sign."""
    llama.config["max_position_embeddings"] = 4096

    def show(data, **fields):
        dataset = lines_file(data) if isinstance(data, list) else str(data)
        config = load_config("finetune_llama", pretrained=llama.write(), dataset=dataset, **fields)
        text = LanguageTask.preview(config, 1000).replace("<|endoftext|>", "$")
        return re.split(r"\n?--- Example .*\n", text)[1:]

    return show


@pytest.fixture(scope="session")
def read_weights():
    """Reads safetensors files by the format's description, as the library has no NumPy type for FP8."""
    types = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}

    def read(folder):
        tensors = {}
        for content in (path.read_bytes() for path in folder.glob("*.safetensors")):
            start = 8 + int.from_bytes(content[:8], "little")
            for name, entry in json.loads(content[8:start]).items():
                if name != "__metadata__":
                    data = content[start:][slice(*entry["data_offsets"])]
                    tensors[name] = np.frombuffer(data, types[entry["dtype"]]).reshape(entry["shape"])
        return tensors

    return read


@pytest.fixture
def gpt2(tmp_path):
    return TinyGPT2(tmp_path / "gpt2")


@pytest.fixture
def deep_gpt2(tmp_path):
    return TinyGPT2(tmp_path / "gpt2", num_layers=2)


@pytest.fixture
def text_file(tmp_path):
    rng = random.Random(0)
    animals = ["cat", "hen", "rat", "dog"]
    path = tmp_path / "text.txt"
    path.write_text("".join(f"the {rng.choice(animals)} met the {rng.choice(animals)}.\n" for _ in range(200)))
    return str(path)
