"""Trains an embedding-bag text classifier, as in fastText, with Adam on only the rows that a batch uses.

    python examples/train_text_classifier.py

It learns which package of Python's standard library a line of source comes from, so it needs no download.
`train` takes any texts and labels. Needs tqdm.
"""

import argparse
import re
import sysconfig
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
from tqdm import trange

import jitkern as jk

PACKAGES = ("asyncio", "email", "logging", "unittest", "xml")
BUCKETS, WIDTH, EPOCHS, BATCH = 1 << 18, 16, 4, 64


def features(text):
    """Return the table's rows for the words of a text, and for its pairs of words."""
    words = re.findall(r"[^\W_]+", text.lower())
    return np.array(
        [zlib.crc32(x.encode()) % BUCKETS for x in (*words, *map(" ".join, pairwise(words)))], int
    )


def ragged(bags):
    """Return the indices of all the bags, and the offsets at which each starts."""
    return np.concatenate(bags), np.cumsum([0, *map(len, bags)])


@jk.jit
def logits(params, indices, offsets):
    table, weight, bias = params
    return jk.linear(jk.embedding_bag(table, indices, offsets, mode="mean"), weight, bias)


def cross_entropy(params, indices, offsets, targets):
    return -(jk.log_softmax(logits(params, indices, offsets)) * targets).sum(axis=1).mean()


@jk.jit
def train_step(params, moments, indices, offsets, targets, step):
    loss, (sparse, *dense) = jk.value_and_grad(cross_entropy, sparse=True)(params, indices, offsets, targets)
    jk.adam(params[0], sparse.values, *moments[0], step=step, lr=0.01, rows=sparse.rows)
    for param, grad, (m, v) in zip(params[1:], dense, moments[1:], strict=True):
        jk.adam(param, grad, m, v, step=step, lr=0.01)
    return loss


def train(texts, labels, rng):
    """Return the parameters of a classifier of texts, for labels that count from 0."""
    bags, classes = [features(text) for text in texts], labels.max() + 1
    targets = np.eye(classes, dtype=np.float32)[labels]
    weight = rng.standard_normal((classes, WIDTH), np.float32) / WIDTH**0.5
    params = [np.zeros((BUCKETS, WIDTH), np.float32), weight, np.zeros(classes, np.float32)]
    moments = [(np.zeros_like(param), np.zeros_like(param)) for param in params]
    step = 0
    for _ in (progress := trange(EPOCHS, unit="epoch")):
        order, losses = rng.permutation(len(bags)), []
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            step += 1
            losses.append(
                train_step(params, moments, *ragged([bags[i] for i in batch]), targets[batch], step)
            )
        progress.set_postfix(loss=f"{np.mean(losses):.4f}")
    return params


def source_lines():
    """Return the distinct lines of five words or more in each package, and the package's number for each."""
    library, labelled = Path(sysconfig.get_path("stdlib")), {}
    for label, package in enumerate(PACKAGES):
        for path in sorted((library / package).rglob("*.py")):
            lines = [] if path.name.startswith("test") else path.read_text("utf-8").splitlines()
            labelled |= {line.strip(): label for line in lines if len(line.split()) >= 5}
    return np.array(list(labelled), object), np.array(list(labelled.values()))


def main():
    (texts, labels), rng = source_lines(), np.random.default_rng(0)
    is_held_out = rng.random(len(texts)) < 0.2
    params = train(texts[~is_held_out], labels[~is_held_out], rng)
    scores = logits(params, *ragged([features(text) for text in texts[is_held_out]]))
    accuracy = np.mean(scores.argmax(axis=1) == labels[is_held_out])
    commonest = np.bincount(labels[is_held_out]).max() / len(scores)
    print(
        f"{accuracy:.1%} of {len(scores)} held-out lines are right; the commonest label has {commonest:.1%}"
    )
    return accuracy


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    main()
