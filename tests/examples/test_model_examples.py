"""The examples that run real models, and those that train small ones."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support import implementations

LINES = ["The invoice is due on Friday.", "", "Our café cat sleeps all day.", "Rain is forecast for Oslo."]


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return importlib.import_module(f"examples.{name}")


def with_weights(module):
    try:
        module.hf_hub_download(module.MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{module.MODEL} cannot be downloaded: {error}")
    return module


@pytest.fixture(scope="module")
def search():
    return example("semantic_search", "huggingface_hub", "safetensors", "tokenizers", "tqdm")


@pytest.fixture(scope="module")
def vision():
    return example("classify_image", "huggingface_hub", "safetensors", "PIL")


def test_minilm_matches_onnx_runtime(search):
    runtime, module = pytest.importorskip("onnxruntime"), with_weights(search)
    session = runtime.InferenceSession(module.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    exact, narrow = (module.encoder(module.load_weights(dtype)) for dtype in (None, "int8"))
    for text in (LINES[0], " ".join(LINES * 20)):
        ids = module.load_tokenizer()(text)[None]
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        expected = session.run(None, feeds)[0][0].mean(0)
        expected /= np.linalg.norm(expected)
        assert_allclose(exact(ids[0]), expected, atol=1e-5)
        assert narrow(ids[0]) @ expected > 0.99


def test_search_finds_the_line(search, tmp_path, capsys):
    (path := tmp_path / "notes.txt").write_bytes("\r\n".join(LINES).encode("utf-8-sig"))
    with_weights(search).main([str(path), "a lazy pet", "--top", "1"])
    assert capsys.readouterr().out.endswith(f"line 3: {LINES[2]}\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_search_names_another_encoding(search, tmp_path, capsys, encoding):
    (path := tmp_path / "notes.txt").write_bytes("\n".join(LINES).encode(encoding))
    with pytest.raises(SystemExit):
        search.main([str(path), "a lazy pet"])
    assert "--encoding" in capsys.readouterr().err
    assert search.read_lines(path, encoding)[1] == (3, LINES[2])


def test_resnet_matches_pytorch(vision, tmp_path, capsys):
    torch, module = pytest.importorskip("torch"), with_weights(vision)
    photo = pytest.importorskip("sklearn.datasets").load_sample_image("flower.jpg")
    module.Image.fromarray(photo).save(path := tmp_path / "flower.png")
    image, classify = module.read_image(path), module.classifier(module.load_weights())
    in_torch = importlib.import_module("benchmarks.cases.models").resnet_in_torch(torch)
    assert_allclose(classify(image), in_torch(torch.from_numpy(image)), atol=1e-4)
    assert "reference" not in implementations(classify, image)
    module.main([str(path)])
    assert "daisy" in capsys.readouterr().out


def test_images_read_as_a_viewer_shows_them(vision, tmp_path, rng):
    pixels = rng.integers(256, size=(30, 50), dtype=np.uint8)
    grey, rotation = vision.Image.fromarray(pixels), vision.Image.Exif()
    rotation[0x0112] = 6  # to be turned clockwise
    forms = [grey.convert("RGB"), grey, grey.convert("RGBA"), grey.convert("P")]
    forms += [vision.Image.fromarray(pixels * np.uint16(257)), grey.rotate(90, expand=True)]
    for index, image in enumerate(forms):
        image.save(tmp_path / f"{index}.png", **({"exif": rotation} if image is forms[-1] else {}))
        assert_array_equal(
            vision.read_image(tmp_path / f"{index}.png"), vision.read_image(tmp_path / "0.png")
        )


def test_digits():
    assert example("train_digits", "sklearn", "tqdm").main() >= 0.97


def test_text_classifier():
    assert example("train_text_classifier", "tqdm").main() >= 0.75
