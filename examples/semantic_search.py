"""Searches the lines of a text file by meaning, with the model all-MiniLM-L6-v2 as one native call.

    python examples/semantic_search.py notes.txt "when is the deadline?"

Needs huggingface_hub, safetensors, tokenizers and tqdm. The weights (90 MB) are downloaded once.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer, Truncation
from tqdm import tqdm

import jitkern as jk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH, MAX_TOKENS = 6, 12, 384, 256


def load_weights(dtype=None):
    """Return the model's parameters as constants, with the layers' matrices stored as `dtype`."""
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        names = [name for name in file.keys() if name.endswith((".weight", ".bias"))]  # noqa: SIM118
        is_matrix = {name: "layer." in name and len(file.get_slice(name).get_shape()) == 2 for name in names}
        return {
            name: jk.constant(file.get_tensor(name), dtype if is_matrix[name] else None) for name in names
        }


def load_tokenizer():
    """Return the function from a text to its token ids, cut off where the model's training did."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    return lambda text: np.array(tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS)).ids)


def encoder(weights):
    """Return the compiled function from the token ids of a text to its embedding, of length 1."""

    def linear(x, name):
        return jk.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return jk.layer_norm(x, weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], 1e-12)

    def self_attention(x, name):
        projections = (linear(x, f"{name}.self.{part}") for part in ("query", "key", "value"))
        q, k, v = (y.reshape(-1, HEADS, WIDTH // HEADS).swapaxes(0, 1) for y in projections)
        context = jk.attention(q, k, v).swapaxes(0, 1).reshape(-1, WIDTH)
        return norm(linear(context, f"{name}.output.dense") + x, f"{name}.output")

    def feed_forward(x, name):
        hidden = jk.gelu(linear(x, f"{name}.intermediate.dense"))
        return norm(linear(hidden, f"{name}.output.dense") + x, f"{name}.output")

    @jk.jit
    def encode(ids):
        x = jk.embedding(weights["embeddings.word_embeddings.weight"], ids)
        # With shape[0], one plan serves many lengths. With len(), each would have its own.
        x += weights["embeddings.position_embeddings.weight"][: ids.shape[0]]
        x += weights["embeddings.token_type_embeddings.weight"][0]
        x = norm(x, "embeddings")
        for layer in range(LAYERS):
            x = self_attention(x, f"encoder.layer.{layer}.attention")
            x = feed_forward(x, f"encoder.layer.{layer}")
        pooled = x.mean(axis=0)
        return pooled / np.linalg.norm(pooled)

    return encode


def read_lines(path, encoding):
    """Return the lines that are not blank, with their numbers."""
    text = path.read_text(encoding)
    if "\0" in text:
        raise UnicodeError("it holds NUL characters, as UTF-16 does")
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError("it holds no text")
    return lines


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help=f"a passage a line; its first {MAX_TOKENS} tokens count")
    parser.add_argument("query", nargs="+", help="what to look for")
    parser.add_argument("--top", type=int, default=3, help="how many lines to show for each query")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16", "int8"], help="how to store the weights"
    )
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
    options = parser.parse_args(arguments)
    if options.top < 1:
        parser.error(f"--top must be at least 1, not {options.top}")
    try:
        lines = read_lines(options.file, options.encoding)
    except UnicodeError as error:
        parser.error(f"{options.file} is not {options.encoding} ({error}): try --encoding utf-16 or cp1252")
    except (OSError, LookupError, ValueError) as error:
        parser.error(f"cannot read {options.file}: {error}")

    tokenize, encode = load_tokenizer(), encoder(load_weights(options.dtype))
    passages = np.stack(
        [encode(tokenize(line)) for _, line in tqdm(lines, unit="line", delay=1, leave=False)]
    )
    for query in options.query:
        print(query)
        scores = jk.matmul(passages, encode(tokenize(query)))
        for index in np.argsort(-scores, kind="stable")[: options.top]:
            number, line = lines[index]
            print(f"  {scores[index]:.3f}  line {number}: {line}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every line
    main()
