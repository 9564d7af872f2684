"""transformers' side of compare.py. `make` writes tiny random checkpoints, and `score` loads and runs exports."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 256}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
TINY = {
    "gpt2": ("gpt2", SIZES | {"bos_token_id": 0, "eos_token_id": 0}),
    "llama-biased": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-dynamic": ("llama", GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-linear": ("llama", GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama-llama3": ("llama", GROUPED | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", GROUPED | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", GROUPED | {"rope_parameters": YARN | {"truncate": False, "attention_factor": 0.9}}),
}


def make(folder):
    torch.manual_seed(0)
    for name, (family, options) in TINY.items():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options))
        for parameter in model.parameters():  # Fresh biases and norms would hide their own misuse.
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / name)


def load(path, dtype=torch.float32):
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, output_loading_info=True)
    assert not any(faults.values()), (path, faults)
    return model


def score(jobs):
    for folder in jobs.iterdir():
        job = json.loads((folder / "job.json").read_text())
        tokens = torch.from_numpy(np.load(folder / "tokens.npy")).long()
        original = load(job["original"])
        results = {"original": original(tokens[:1]).logits}
        results["adapter"] = peft.PeftModel.from_pretrained(original, folder / "adapter")(tokens[:1]).logits
        results |= {name: load(folder / name)(tokens[:1]).logits for name in ("whole", "float32")}
        for name in filter(lambda name: (folder / name).exists(), ("float32", "bfloat16", "fp8")):
            model = load(folder / name, "auto")
            results[f"{name}_loss"] = torch.stack([model(rows, labels=rows).loss for rows in tokens.split(4)]).mean()
        if (folder / "fp8/tokenizer_config.json").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "fp8")
            if tokenizer.chat_template:
                results["chat"] = torch.tensor(tokenizer.apply_chat_template(job["messages"])["input_ids"])
        np.savez(folder / "theirs.npz", **{name: value.numpy() for name, value in results.items()})


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        {"make": make, "score": score}[sys.argv[1]](Path(sys.argv[2]))
