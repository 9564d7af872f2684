"""Compares our models, chat tokens and exports with transformers' and PEFT's. It is no part of `make test`.

It needs PyTorch, so `reference.py` runs in an environment of its own.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from scaled_training.experiments.tasks.language.data.messages import Conversation
from scaled_training.experiments.tasks.language.data.sources import training_files
from scaled_training.experiments.tasks.language.decoder import Adapters
from scaled_training.experiments.tasks.language.huggingface.pretrained import Pretrained
from scaled_training.experiments.tasks.readers.files import read_blocks

LENGTH, ROWS = 128, 32
ADAPTERS = Adapters(rank=4, alpha=8.0)
TURNS = [("user", "Who is there?"), ("assistant", "Nay, answer me."), ("user", "Bernardo?"), ("assistant", " Hé 🎭")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def reference(python, command, folder):
    subprocess.run([python, Path(__file__).with_name("reference.py"), command, folder], check=True)


def logits(model, tokens):
    return np.asarray(nnx.jit(lambda model: model(tokens[:1]))(model))


def write_ours(pretrained, tokens, folder):
    """Writes each export of the model with random adapters. Returns our logits, without them and with."""
    graphdef, abstract = nnx.split(nnx.eval_shape(lambda: pretrained.architecture.build(rngs=nnx.Rngs(0))))
    base = pretrained.weights.load(abstract)
    adapted = nnx.eval_shape(lambda: pretrained.architecture.build(adapters=ADAPTERS, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    factors = jax.tree.map(lambda x: rng.normal(0, 0.03, x.shape).astype(x.dtype), nnx.state(adapted, nnx.LoRAParam))
    params = nnx.merge_state(base, factors)
    folder.mkdir()
    pretrained.export(base, folder / "whole")
    for format in ("float32", "bfloat16", "fp8")[: 3 if pretrained.weights.layout.kernels_transposed else 2]:
        pretrained.export(params, folder / format, format, ADAPTERS)
    pretrained.export_adapter(params, folder / "adapter", ADAPTERS)
    np.save(folder / "tokens.npy", tokens)
    (folder / "job.json").write_text(json.dumps({"original": str(pretrained.folder), "messages": MESSAGES}))
    return logits(nnx.merge(graphdef, base), tokens), logits(nnx.merge(nnx.graphdef(adapted), params), tokens)


def checks(pretrained, plain, adapted, folder):
    """Each check's name, figure and limit."""
    theirs = np.load(folder / "theirs.npz")
    for name, ours in {"original": plain, "whole": plain, "float32": adapted, "adapter": adapted}.items():
        yield f"{name}: logits' largest error, relative", np.abs(ours - theirs[name]).max() / np.abs(ours).max(), 1e-4
    for name, limit in {"bfloat16": 0.01, "fp8": 0.03}.items():
        if f"{name}_loss" in theirs:
            perplexity, exact = np.exp(theirs[f"{name}_loss"]), np.exp(theirs["float32_loss"])
            yield f"{name}: perplexity {perplexity:.3f} for {exact:.3f}", abs(perplexity / exact - 1), limit
    if "chat" in theirs:
        ours = list(pretrained.chat.examples(Conversation(MESSAGES, {})))[-1].tokens
        yield "chat: tokens that differ", np.count_nonzero(ours != theirs["chat"][: len(ours)]), 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has torch, transformers, peft and compressed-tensors")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="compared after the tiny ones")
    parser.add_argument("--text", default="tiny_shakespeare", help="its last tokens are scored")
    args = parser.parse_args()
    real = Pretrained(args.model)
    text = "".join(read_blocks(training_files(args.text).train[0], "utf-8"))
    tokens = real.tokenizer.encode(text)[-ROWS * LENGTH :].reshape(ROWS, LENGTH)
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        tiny, jobs = Path(scratch, "tiny"), Path(scratch, "jobs")
        reference(args.python, "make", tiny)
        jobs.mkdir()
        models = {}
        for folder in sorted(tiny.iterdir()):
            shutil.copy(real.folder / "tokenizer.json", folder)
            models[folder.name] = Pretrained(str(folder)), tokens[:4] % 256
        models["real"] = real, tokens
        ours = {name: write_ours(*job, jobs / name) for name, job in models.items()}
        reference(args.python, "score", jobs)
        for name, (pretrained, _) in models.items():
            for check, figure, limit in checks(pretrained, *ours[name], jobs / name):
                failures += not figure <= limit
                label = args.model if name == "real" else name
                print(f"{'ok' if figure <= limit else 'FAILED':<7}{label:<16} {check}: {figure:.2g} (limit {limit})")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
