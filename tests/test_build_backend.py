import importlib.util
from pathlib import Path

import pytest


@pytest.fixture
def backend(tmp_path, monkeypatch):
    pytest.importorskip("setuptools")
    spec = importlib.util.spec_from_file_location("backend", Path(__file__).parents[1] / "build_backend.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.BUNDLE = tmp_path / "_bundled"
    module.DEBIAN_CODE = "no/such/peachpy"
    monkeypatch.delenv("JITKERN_PEACHPY_DIR", raising=False)
    return module


def test_a_named_folder_is_bundled_with_its_licence_and_survives_a_bad_one(backend, tmp_path, monkeypatch):
    (tmp_path / "source/peachpy/x86_64").mkdir(parents=True)
    (tmp_path / "source/peachpy/x86_64/avx.py").write_text("code")
    (tmp_path / "source/LICENSE.rst").write_text("licence")
    monkeypatch.setenv("JITKERN_PEACHPY_DIR", str(tmp_path / "source"))
    backend.bundle_peachpy()
    monkeypatch.setenv("JITKERN_PEACHPY_DIR", str(tmp_path / "typo"))
    with pytest.raises(SystemExit, match="typo holds no"):
        backend.bundle_peachpy()
    assert (backend.BUNDLE / "peachpy/x86_64/avx.py").read_text() == "code"
    assert (backend.BUNDLE / "LICENSE").read_text() == "licence"


def test_each_instruction_gets_a_file(backend):
    folder = backend.BUNDLE / "peachpy/x86_64"
    folder.mkdir(parents=True)
    for module in backend.INSTRUCTION_MODULES:
        (folder / f"{module}.py").write_text(f"import x\nclass A(I):\n    {module}\nclass B(I):\n    b\n")
    backend.split_instructions()
    files = {path.name: path.read_text() for path in (backend.BUNDLE / "instructions").iterdir()}
    assert files == {"A.py": "class A(I):\n    generic", "B.py": "class B(I):\n    b\n"}


def test_without_any_source_the_build_says_what_to_do(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="(?s)no apt-get.*JITKERN_PEACHPY_DIR"):
        backend.bundle_peachpy()
