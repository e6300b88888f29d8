"""Names what an image shows, with timm/resnet18.a1_in1k as one native call.

    python examples/classify_image.py photo.jpg

Needs huggingface_hub, safetensors and pillow. The weights (47 MB) are downloaded once.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors import safe_open

import jitkern as jk

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # its configuration names the same ImageNet classes
SIDE, CROP = 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_weights():
    """Return the model's parameters as constants."""
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        return {name: jk.constant(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118


def classifier(weights):
    """Return the compiled function from (N, 3, H, W) images to the logits of the 1,000 classes."""

    def conv(x, name, norm, stride=1):
        weight = weights[f"{name}.weight"]
        y = jk.conv(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return jk.batch_norm(y, *statistics)

    def block(x, name, stride):
        y = jk.relu(conv(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride != 1:
            x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return jk.relu(conv(y, f"{name}.conv2", f"{name}.bn2") + x)

    @jk.jit
    def classify(images):
        x = jk.relu(conv(images, "conv1", "bn1", stride=2))
        x = jk.max_pool(x, 3, stride=2, padding=1)
        for stage, stride in enumerate([1, 2, 2, 2], 1):
            x = block(x, f"layer{stage}.0", stride)
            x = block(x, f"layer{stage}.1", 1)
        return jk.linear(x.mean(axis=(2, 3)), weights["fc.weight"], weights["fc.bias"])

    return classify


def read_image(path):
    """Return the centre of an image as a viewer shows it, normalized, with the shape (1, 3, SIDE, SIDE)."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # conversion would clip its 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no fixed range: save it with 8 or 16 bits")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
        "RGB"
    )
    side = min(image.size) * CROP
    left, top = (image.width - side) / 2, (image.height - side) / 2
    centre = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    pixels = (np.asarray(centre, np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", type=Path, help="any file that Pillow opens")
    options = parser.parse_args(arguments)
    try:
        image = read_image(options.image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {options.image}: {error}")

    labels = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())["id2label"]
    (probabilities,) = jk.softmax(classifier(load_weights())(image))
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
