"""The real models of the examples, with their published weights."""

import importlib
from functools import cache
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Work
from benchmarks.peers.graphs import Graph, onnx

DTYPES = ("float32",)
STATISTICS = ("running_mean", "running_var", "weight", "bias")
BLOCKS = [(f"layer{i}.{j}", 2 if i > 1 and j == 0 else 1) for i in (1, 2, 3, 4) for j in (0, 1)]


@cache
def example(name: str) -> tuple[Any, dict[str, Array]]:
    """An example's module, and its model's parameters as plain arrays."""
    module = importlib.import_module(f"examples.{name}")
    return module, {key: np.asarray(value) for key, value in module.load_weights().items()}


class PublishedMiniLm(Graph):
    """The model's ONNX export, for one length. It stops before the pooling, which is not timed."""

    def _model(self) -> bytes:
        download = importlib.import_module("huggingface_hub").hf_hub_download
        model = importlib.import_module("onnx").load(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        for source in model.graph.input:
            for axis, size in zip(
                source.type.tensor_type.shape.dim, self.feeds[source.name].shape, strict=True
            ):
                axis.dim_value = size
        self.output = model.graph.output[0].name
        return bytes(model.SerializeToString())

    def _logical(self, output: Array) -> Array:
        pooled = output[0].mean(0)
        return pooled / np.linalg.norm(pooled)


def minilm_in_torch(torch: Any) -> Any:
    """The function from token ids to the embedding."""
    weights = {key: torch.from_numpy(value) for key, value in example("semantic_search")[1].items()}
    functional = torch.nn.functional

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        scale, shift = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, scale.shape, scale, shift, 1e-12)

    def encode(ids: Any) -> Any:
        words, places, kinds = (
            weights[f"embeddings.{table}_embeddings.weight"] for table in ("word", "position", "token_type")
        )
        x = norm(words[ids] + places[: len(ids)] + kinds[0], "embeddings")
        for name in (f"encoder.layer.{layer}" for layer in range(6)):
            parts = (linear(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
            heads = (part.view(1, len(x), 12, -1).transpose(1, 2) for part in parts)
            context = functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
            x = norm(linear(context, f"{name}.attention.output.dense") + x, f"{name}.attention.output")
            hidden = functional.gelu(linear(x, f"{name}.intermediate.dense"))
            x = norm(linear(hidden, f"{name}.output.dense") + x, f"{name}.output")
        return functional.normalize(x.mean(0), dim=0)

    return encode


def minilm(data: Data, tokens: int, weights: str = "") -> Work:
    """One text's embedding. The peers stay in float32 when our `weights` are narrow."""
    module, ids = example("semantic_search")[0], data.rng.integers(1000, 30000, (1, tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    graph = PublishedMiniLm("", feeds)
    rivals = [Entry("onnxruntime", graph.onnxruntime), Entry("openvino", graph.openvino)]
    return Work(
        lambda: Call(module.encoder(module.load_weights(weights or None)), ids[0]),
        [*rivals, peers.torch(minilm_in_torch, ids[0])],
        flops=6 * 2 * tokens * (12 * 384 * 384 + 2 * tokens * 384),
        tolerance=0.2 if weights else 1e-4,
        arithmetic=weights or None,
    )


def resnet_in_torch(torch: Any) -> Any:
    """The function from images to logits."""
    weights = {key: torch.from_numpy(value) for key, value in example("classify_image")[1].items()}
    functional = torch.nn.functional

    def conv(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        weight = weights[f"{name}.weight"]
        y = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return functional.batch_norm(y, *(weights[f"{norm}.{part}"] for part in STATISTICS))

    def classify(x: Any) -> Any:
        x = functional.max_pool2d(conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for name, stride in BLOCKS:
            y = conv(conv(x, f"{name}.conv1", f"{name}.bn1", stride).relu(), f"{name}.conv2", f"{name}.bn2")
            x = (
                y + (x if stride == 1 else conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2))
            ).relu()
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    return classify


def resnet_in_onnx(images: Array) -> list[Entry]:
    """Both runtimes' entries."""
    weights = {key.replace(".", "_"): x for key, x in example("classify_image")[1].items() if x.ndim}
    nodes = []

    def node(operation: str, *inputs: str) -> str:
        nodes.append(f"t{len(nodes)} = {operation}({', '.join(inputs).replace('.', '_')})")
        return f"t{len(nodes) - 1}"

    def conv(x: str, name: str, norm: str, stride: int = 1) -> str:
        pads = [weights[f"{name}.weight".replace(".", "_")].shape[-1] // 2] * 4
        y = node(f"Conv<strides={[stride] * 2}, pads={pads}>", x, f"{name}.weight")
        return node("BatchNormalization", y, *(f"{norm}.{part}" for part in STATISTICS[2:] + STATISTICS[:2]))

    x = node("Relu", conv("x", "conv1", "bn1", 2))
    x = node("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>", x)
    for name, stride in BLOCKS:
        y = conv(
            node("Relu", conv(x, f"{name}.conv1", f"{name}.bn1", stride)), f"{name}.conv2", f"{name}.bn2"
        )
        x = x if stride == 1 else conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = node("Relu", node("Add", y, x))
    features = node("Flatten", node("GlobalAveragePool", x))
    return onnx(
        " ".join(nodes) + f" y = Gemm<transB=1>({features}, fc_weight, fc_bias)", {"x": images}, **weights
    )


def resnet18(data: Data, batch: int) -> Work:
    """The logits of 224 by 224 images."""
    module, images = example("classify_image")[0], data.normal(batch, 3, 224, 224)
    return Work(
        lambda: Call(module.classifier(module.load_weights()), images),
        [peers.torch(resnet_in_torch, images), *resnet_in_onnx(images)],
        flops=3.63e9 * batch,
        tolerance=1e-4,
    )


NAMED = [
    *(Case(minilm, tokens, weights=weights) for weights in ("", "bfloat16", "int8") for tokens in (16, 128)),
    Case(resnet18, 1),
]


def draw(draw: Draw) -> Case:
    """A text of any length, or a small batch of images."""
    return Case(resnet18, draw.size(1, 4)) if draw.random() < 0.2 else Case(minilm, draw.size(3, 256))
