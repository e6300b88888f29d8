"""The examples of pooled rows, run as a user runs them."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_seq_pool_uses_one_kernel_for_every_height(capsys):
    runpy.run_path(str(EXAMPLES / "seq_pool.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "mean: [1. 2.], [0. 0.], [7. 8.]" in printed
    errors, kernels = zip(*re.findall(r"error (\S+), (\d+) kernels", printed), strict=True)
    assert len(errors) == 3 and max(map(float, errors)) < 1e-6 and len(set(kernels)) == 1


def test_sentence_embeddings_find_the_related_sentence(capsys):
    for package in ("huggingface_hub", "safetensors", "tokenizers"):
        pytest.importorskip(package)
    example = runpy.run_path(str(EXAMPLES / "sentence_embeddings.py"))
    example["main"]([])
    assert "puppies" in capsys.readouterr().out.splitlines()[1]
    embed = example["Embedder"]()
    mean = embed.table[[embed.tokenizer.token_to_id(word) for word in ("hello", "world")]].mean(0)
    np.testing.assert_allclose(embed(["", "Hello world"]), [0 * mean, mean / np.linalg.norm(mean)], atol=1e-6)
