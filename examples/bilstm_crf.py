"""Tags English text with parts of speech, by a BiLSTM-CRF that it trains first.

    python examples/bilstm_crf.py "They book a room, and she reads a book."

It learns from the 60 model-labelled sentences in tagged_sentences.txt, and holds some out to measure itself.
That is enough to show the model at work, and far too little for a tagger to rely on.
"""

import argparse
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import jitkern as jk

TAGS = ["NOUN", "VERB", "ADJ", "ADV", "PRON", "DET", "ADP", "CONJ", "NUM", "PART", "PUNCT"]
BUCKETS, WIDTH, HIDDEN = 8192, 32, 32
# As in Pride and Prejudice (Jane Austen, 1813) and Alice's Adventures in Wonderland (Lewis Carroll, 1865).
SAMPLE = """It is a truth universally acknowledged, that a single man in possession of a good fortune, must be
in want of a wife. Alice was beginning to get very tired of sitting by her sister on the bank."""

Weights = dict[str, Any]
Sentence = list[str]


def features(word: str) -> list[int]:
    """Return the table rows of a word, its endings and its shape. All but the first suit unknown words."""
    shape = "digit" if word[0].isdigit() else "mark" if not word[0].isalpha() else str(word[0].isupper())
    word = word.lower()
    names = [f"word {word}", f"end {word[-3:]}", f"tail {word[-2:]}", f"last {word[-1]}", f"shape {shape}"]
    return [zlib.crc32(name.encode(errors="replace")) % BUCKETS for name in names]


def encode(sentences: list[Sentence]) -> tuple[Any, Any]:
    """Return the features as (steps, batch, 5), and the sentences' lengths."""
    lengths = np.array([len(words) for words in sentences])
    rows = np.zeros((lengths.max(), len(sentences), 5), np.int64)
    for index, words in enumerate(sentences):
        rows[: len(words), index] = [features(word) for word in words]
    return rows, lengths


def emissions(weights: Weights, rows: Any, lengths: Any, kept: Any = None) -> Any:
    """Return each tag's score for each word, as (steps, batch, tags). `kept` weighs the features."""
    steps, batch, count = rows.shape
    x = jk.embedding_bag(weights["table"], rows.reshape(-1, count), weights=kept).reshape(steps, batch, WIDTH)
    forward, _, _ = jk.lstm(x, weights["forward ih"], weights["forward hh"], lengths=lengths)
    backward, _, _ = jk.lstm(x, weights["backward ih"], weights["backward hh"], lengths=lengths, reverse=True)
    return jk.linear(jk.concat([forward, x, backward], axis=2), weights["output"])


def loss(weights: Weights, rows: Any, lengths: Any, kept: Any, gold: Any) -> Any:
    """Return the CRF's negative log-likelihood of one-hot `gold` tags, which are zero in the padding."""
    scores, transitions = emissions(weights, rows, lengths, kept), weights["transitions"]
    right = (scores * gold).sum() + ((gold[:-1] @ transitions) * gold[1:]).sum()
    paths = scores[0]  # the log of the summed scores of all paths, by their last tag
    for step in range(1, len(scores)):
        longer = jk.logsumexp(paths[:, :, None] + transitions, axis=1) + scores[step]
        paths = jk.where(lengths[:, None] > step, longer, paths)
    return (jk.logsumexp(paths, axis=1).sum() - right) / len(lengths)


@jk.jit
def train_step(weights: Weights, moments: Weights, step: int, *batch: Any) -> None:
    """Compute the gradient and apply Adam, as one native call."""
    for name, grad in jk.grad(loss)(weights, *batch).items():
        jk.adamw(weights[name], grad, *moments[name], step=step, lr=0.01, weight_decay=0.3)


def train(sentences: list[Sentence], tags: list[list[int]], steps: int = 400) -> Weights:
    """Return trained weights, as constants."""
    rng = np.random.default_rng(0)
    shapes = {"output": (len(TAGS), WIDTH + 2 * HIDDEN), "transitions": (len(TAGS), len(TAGS))}
    for direction in ("forward", "backward"):
        shapes |= {f"{direction} ih": (4 * HIDDEN, WIDTH), f"{direction} hh": (4 * HIDDEN, HIDDEN)}
    weights = {name: rng.standard_normal(shape, np.float32) / 10 for name, shape in shapes.items()}
    weights["table"] = np.zeros((BUCKETS, WIDTH), np.float32)  # so that an unknown feature says nothing
    moments = {name: (np.zeros_like(w), np.zeros_like(w)) for name, w in weights.items()}
    rows, lengths = encode(sentences)
    gold = np.zeros((*rows.shape[:2], len(TAGS)), np.float32)
    for index, path in enumerate(tags):
        gold[range(len(path)), index, path] = 1
    for step in range(1, steps + 1):
        # Hiding features at random teaches the model to read a word that it does not know from its context.
        kept = rng.random((rows.size // 5, 5)) < [0.5, 0.5, 0.6, 0.7, 0.9]
        train_step(weights, moments, step, rows, lengths, kept.astype(np.float32), gold)
    return {name: jk.constant(w) for name, w in weights.items()}


@jk.jit
def best_path(weights: Weights, rows: Any) -> Any:
    """Return the tags of one sentence."""
    return jk.crf_decode(emissions(weights, rows, None)[:, 0], weights["transitions"])


def tag(weights: Weights, words: Sentence) -> list[str]:
    """Return each word's part of speech."""
    return [TAGS[index] for index in best_path(weights, encode([words])[0])]


def read_corpus() -> tuple[list[Sentence], list[list[int]]]:
    """Return the sentences and their tags."""
    lines = Path(__file__).with_name("tagged_sentences.txt").read_text(encoding="utf-8").splitlines()
    pairs = [[token.split("/") for token in line.split()] for line in lines if not line.startswith("#")]
    return [[word for word, _ in row] for row in pairs], [[TAGS.index(t) for _, t in row] for row in pairs]


def main() -> None:
    """Train, report the accuracy on the held-out sentences, and tag the text."""
    parser = argparse.ArgumentParser(description="Tag English text with parts of speech.")
    parser.add_argument(
        "text", nargs="?", default=SAMPLE, help="what to tag (default: two famous first lines)"
    )
    text = parser.parse_args().text
    sentences, tags = read_corpus()
    weights = train(sentences[:-10], tags[:-10])
    found = [name for words in sentences[-10:] for name in tag(weights, words)]
    right = np.equal(found, [TAGS[index] for path in tags[-10:] for index in path])
    print(f"{right.mean():.0%} of {right.size} held-out words have their model-labelled tag")
    for sentence in re.split(r"(?<=[.!?])\s+", text):
        if words := re.findall(r"\w+(?:['\u2019-]\w+)*|\S", sentence):
            print(*(f"{word}/{name}" for word, name in zip(words, tag(weights, words), strict=True)))


if __name__ == "__main__":
    main()
