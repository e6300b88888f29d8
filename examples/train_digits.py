"""Trains a small convolutional network on scikit-learn's handwritten digits. Each step is one native call.

    python examples/train_digits.py

Needs scikit-learn, which carries the images (from the UCI Machine Learning Repository), and tqdm.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jitkern as jk

EPOCHS, BATCH = 20, 32
SHAPES = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "output": (10, 32 * 4 * 4)}


def initial_parameters(rng):
    """Return He's random weights and zero biases."""
    params = {}
    for name, shape in SHAPES.items():
        params[f"{name}.weight"] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        params[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    return params


@jk.jit
def logits(params, images):
    x = jk.relu(jk.conv(images, params["first.weight"], params["first.bias"], padding=1))
    x = jk.relu(jk.conv(x, params["second.weight"], params["second.bias"], padding=1))
    x = jk.max_pool(x, 2).reshape(images.shape[0], -1)
    return jk.linear(x, params["output.weight"], params["output.bias"])


def cross_entropy(params, images, labels):
    return -np.take_along_axis(jk.log_softmax(logits(params, images)), labels[:, None], axis=1).mean()


@jk.jit
def train_step(params, moments, images, labels, step, rate):
    loss, grads = jk.value_and_grad(cross_entropy)(params, images, labels)
    for name in params:
        jk.adamw(params[name], grads[name], *moments[name], step=step, lr=rate)
    return loss


def main():
    digits, rng = load_digits(), np.random.default_rng(0)
    pixels = (digits.images[:, None] / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(pixels, digits.target, random_state=0)
    params = initial_parameters(rng)
    moments = {name: (np.zeros_like(param), np.zeros_like(param)) for name, param in params.items()}
    step = 0
    for epoch in (progress := trange(EPOCHS, unit="epoch")):
        batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        rate, losses = 5e-3 * (1 - epoch / EPOCHS), []
        for batch in batches:
            step += 1
            losses.append(train_step(params, moments, images[batch], labels[batch], step, rate))
        progress.set_postfix(loss=f"{np.mean(losses):.4f}")
    accuracy = np.mean(logits(params, test_images).argmax(axis=1) == test_labels)
    print(f"{accuracy:.1%} of {len(test_labels)} held-out digits are right")
    return accuracy


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    main()
