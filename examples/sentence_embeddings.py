"""Rank sentences by their likeness to a query, from the mean of their tokens' vectors.

    python examples/sentence_embeddings.py "a query" "a sentence" "another sentence" ...

The vectors are the token table of sentence-transformers/all-MiniLM-L6-v2, without its transformer, so word
order plays no part. It needs the `examples` extra, and downloads 90 MB on its first run.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

import jitkern as jk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "A dog runs across the park"
SENTENCES = (
    "The central bank raised interest rates",
    "Two puppies are running on the grass",
    "Simmer the tomatoes with garlic and basil",
    "The compiler emits vector instructions",
)


class Embedder:
    """Turns sentences into unit vectors."""

    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
        with safe_open(hf_hub_download(MODEL, "model.safetensors"), framework="numpy") as weights:
            self.table = weights.get_tensor("embeddings.word_embeddings.weight")

    def __call__(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        """Embed a ragged batch: all the tokens in one array, and offsets where each sentence starts."""
        encodings = self.tokenizer.encode_batch(
            list(sentences), add_special_tokens=False, padding=None, truncation=None
        )
        tokens = np.array([token for encoding in encodings for token in encoding.ids], np.int64)
        offsets = np.cumsum([0, *map(len, encodings)])
        means: NDArray[np.float32] = jk.embedding_bag(self.table, tokens, offsets, mode="mean")
        jk.divide(means, jk.maximum(jk.norm(means, axis=1, keepdims=True), 1e-12), out=means)
        return means


def main(arguments: Sequence[str] | None = None) -> None:
    """Print each sentence's cosine with the query, highest first."""
    parser = argparse.ArgumentParser(description="Rank sentences by their likeness to a query.")
    parser.add_argument("query", nargs="?", default=QUERY, help="what to look for (default: a sample)")
    parser.add_argument(
        "sentences", nargs="*", default=SENTENCES, help="what to rank (default: four samples)"
    )
    options = parser.parse_args(arguments)
    vectors = Embedder()([options.query, *options.sentences])
    cosines = jk.matmul(vectors[1:], vectors[0])
    print(f"query: {options.query}")
    for index in np.argsort(-cosines):
        print(f"{cosines[index]:6.3f}  {options.sentences[index]}")


if __name__ == "__main__":
    main()
