import json
import shutil
from unittest import mock

import huggingface_hub.constants
import huggingface_hub.errors
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from scaled_training.experiments.errors import UserError
from scaled_training.experiments.tasks.language.data import text as text_module
from scaled_training.experiments.tasks.language.huggingface.pretrained import Pretrained
from scaled_training.experiments.tasks.language.model import GPT2

TOKENS = np.array([7, 200, 3, 3, 263, 41, 0, 99])
EMBEDDING = "transformer.wte.weight"


def load(name):
    pretrained = Pretrained(name)
    graphdef, abstract = nnx.split(nnx.eval_shape(lambda: GPT2(pretrained.architecture, rngs=nnx.Rngs(0))))
    return pretrained, graphdef, pretrained.weights.load(abstract)


@jax.jit
def logits(graphdef, params):
    return nnx.merge(graphdef, params)(TOKENS[None])[0]


def as_released(gpt2):
    pass


def without_prefix(gpt2):
    gpt2.tensors = {name.removeprefix("transformer."): tensor for name, tensor in gpt2.tensors.items()}


def in_float16(gpt2):
    gpt2.config["torch_dtype"] = "float16"
    gpt2.tensors = {name: tensor.astype(np.float16) for name, tensor in gpt2.tensors.items()}


def in_bfloat16(gpt2):
    gpt2.config["dtype"] = "bfloat16"
    gpt2.tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in gpt2.tensors.items()}


def with_a_copy_as_head(gpt2):
    gpt2.tensors["lm_head.weight"] = gpt2.tensors[EMBEDDING].copy()


def with_a_separate_head(gpt2):
    gpt2.config["tie_word_embeddings"] = False
    gpt2.tensors["lm_head.weight"] = gpt2.tensors[EMBEDDING][::-1].copy()


@pytest.mark.parametrize(
    "layout", [as_released, without_prefix, in_float16, in_bfloat16, with_a_copy_as_head, with_a_separate_head]
)
def test_a_model_gives_numpys_logits_and_exports_as_float32_under_the_same_names(deep_gpt2, layout, tmp_path):
    layout(deep_gpt2)
    pretrained, graphdef, params = load(deep_gpt2.write())
    np.testing.assert_allclose(logits(graphdef, params), deep_gpt2.logits(TOKENS), atol=1e-5)

    pretrained.export(jax.tree.map(lambda leaf: -np.asarray(leaf), params), tmp_path / "out")
    exported = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == deep_gpt2.tensors.keys()
    for name, tensor in deep_gpt2.tensors.items():
        sign = 1 if name.endswith(".attn.bias") else -1
        np.testing.assert_array_equal(exported[name], sign * tensor.astype(np.float32), strict=True)
    assert "float16" not in (tmp_path / "out/config.json").read_text()
    assert Pretrained(str(tmp_path / "out")).architecture == pretrained.architecture


def test_a_tied_embedding_that_is_stored_as_the_head_alone_is_exported_under_both_names(gpt2, tmp_path):
    embedding = gpt2.tensors["lm_head.weight"] = gpt2.tensors.pop(EMBEDDING)
    pretrained, _, params = load(gpt2.write())
    np.testing.assert_array_equal(params["wte"]["embedding"][...], embedding)
    pretrained.export(jax.tree.map(np.negative, params), tmp_path / "out")
    exported = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    np.testing.assert_array_equal([exported[EMBEDDING], exported["lm_head.weight"]], [-embedding] * 2)


def test_sharded_weights_load_from_their_own_folder_only(deep_gpt2):
    folder = deep_gpt2.folder
    deep_gpt2.write()
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(deep_gpt2.tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({k: v for k, v in deep_gpt2.tensors.items() if shards[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_allclose(logits(*load(str(folder))[1:]), deep_gpt2.logits(TOKENS), atol=1e-5)

    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {EMBEDDING: "../other"}}))
    with pytest.raises(UserError, match="files in the same folder"):
        load(str(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "'mamba', and only gpt2, llama, qwen2, qwen3"),
        ({"scale_attn_by_inverse_layer_idx": True}, "sets scale_attn_by_inverse_layer_idx"),
        ({"activation_function": "mish"}, "activation 'mish'"),
        ({"n_head": 3}, "multiple of n_head"),
        ({"n_layer": "2"}, "n_layer .* must be a positive int"),
        ({"n_layer": 3}, r"they lack h\.2\."),
        ({"n_layer": 1}, r"they also hold h\.1\."),
        ({"n_inner": 8}, r"has shape \(64,\), but config.json implies \(8,\)"),
        ({"tie_word_embeddings": False}, "they lack lm_head.weight"),
    ],
)
def test_a_config_that_would_give_other_logits_is_refused(deep_gpt2, fields, message):
    deep_gpt2.config |= fields
    with pytest.raises(UserError, match=message):
        load(deep_gpt2.write())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (EMBEDDING, lambda tensor: tensor.astype(np.int8), "stored as I8"),
        (EMBEDDING, lambda tensor: np.where(tensor > 0.5, np.nan, tensor), "holds NaN"),
        ("lm_head.weight", lambda tensor: tensor + 1, "but they differ"),
    ],
)
def test_unusable_tensors_are_refused(gpt2, name, change, message):
    gpt2.tensors[name] = change(gpt2.tensors[EMBEDDING])
    with pytest.raises(UserError, match=message):
        load(gpt2.write())


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(gpt2, file):
    gpt2.write()
    path = gpt2.folder / file
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match=file):
        load(str(gpt2.folder))
    path.unlink()
    with pytest.raises(UserError, match=file):
        load(str(gpt2.folder))


def test_a_name_is_found_in_the_hubs_cache_when_offline(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    gpt2.folder = repository / "snapshots" / commit
    gpt2.write()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert Pretrained("someone/tiny").folder == gpt2.folder
    with pytest.raises(UserError, match=r"(?s)'someone/other' is not a folder.*pretrained=FOLDER"):
        Pretrained("someone/other")


def test_shards_of_any_name_and_named_templates_are_downloaded_and_exported(llama, tmp_path, monkeypatch):
    llama.write()
    (llama.folder / "model.safetensors").rename(llama.folder / "weights[1].safetensors")
    index = {"weight_map": dict.fromkeys(llama.tensors, "weights[1].safetensors")}
    (llama.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (llama.folder / "consolidated.safetensors").write_text("Another program's copy.")
    (llama.folder / "chat_template.jinja").write_text("default")
    (named := llama.folder / "additional_chat_templates/tool_use.jinja").parent.mkdir()
    named.write_text("{{ tools[0].name }}")

    def download(name, allow_patterns):
        names = [path.relative_to(llama.folder).as_posix() for path in llama.folder.rglob("*.*")]
        for each in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "hub" / each).parent.mkdir(exist_ok=True)
            shutil.copy(llama.folder / each, tmp_path / "hub" / each)
        return tmp_path / "hub"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    pretrained = Pretrained("someone/tiny")
    assert not (tmp_path / "hub/consolidated.safetensors").exists()
    abstract = nnx.state(nnx.eval_shape(lambda: pretrained.architecture.build(rngs=nnx.Rngs(0))))
    pretrained.export(pretrained.weights.load(abstract), tmp_path / "out")
    exported = Pretrained(str(tmp_path / "out")).tokenizer.transformers
    assert exported.apply_chat_template([{"role": "user"}], tools=[{"name": "f"}], tokenize=False) == "f"
    digests = pretrained.digests()
    named.write_text("{{ tools }}")
    assert Pretrained("someone/tiny").digests() != digests


def test_a_wrong_path_is_not_taken_for_a_name(gpt2):
    with pytest.raises(UserError, match="does not exist"):
        Pretrained(str(gpt2.folder))
    with pytest.raises(UserError, match="is a file"):
        Pretrained(gpt2.write() + "/model.safetensors")


@pytest.mark.parametrize("older_files", [False, True])
@pytest.mark.parametrize("piece_length", [7, 1000])
def test_text_is_tokenized_by_its_merges_whatever_the_pieces(gpt2, older_files, piece_length, monkeypatch):
    monkeypatch.setattr(text_module, "PIECE_CHARACTERS", piece_length)
    gpt2.write()
    if older_files:
        model = json.loads((gpt2.folder / "tokenizer.json").read_text())["model"]
        (gpt2.folder / "tokenizer.json").unlink()
        (gpt2.folder / "vocab.json").write_text(json.dumps(model["vocab"]))
        (gpt2.folder / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *model["merges"]]).encode())
    tokenizer = Pretrained(str(gpt2.folder)).tokenizer
    text = "he   cat the é\n<|endoftext|>"
    expected = [gpt2.vocabulary[token] for token in ["he", "ĠĠ", "Ġcat", "Ġthe", "Ġ", "Ã", "©", "Ċ", "<|endoftext|>"]]
    assert tokenizer.encode(text).tolist() == expected
    assert tokenizer.decode(expected) == text


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (huggingface_hub.errors.GatedRepoError, r"(?s)is a gated model.*Access is restricted.*HF_TOKEN"),
        (huggingface_hub.errors.HfHubHTTPError, r"(?s)didn't supply.*Access is restricted.*No snapshot"),
    ],
)
def test_a_hub_error_keeps_its_cause(monkeypatch, cause, message):
    def refuse(name, allow_patterns):
        answer = cause("403 Client Error.\n\nAccess is restricted.", response=mock.Mock(headers={}))
        raise huggingface_hub.errors.LocalEntryNotFoundError("No snapshot on disk.") from answer

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=message):
        Pretrained("someone/gated")
