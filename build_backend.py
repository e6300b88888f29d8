"""Setuptools, after one more step: putting PeachPy, unchanged, into the package.

PyPI has no usable release of PeachPy to depend on. docs/install.md says where it is taken from.
"""

import compileall
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (the hooks that need no change)

PACKAGE = Path(__file__).parent / "jitkern"
BUNDLE = PACKAGE / "x86" / "_bundled"
DEBIAN_CODE = "usr/lib/python3/dist-packages/peachpy"
DEBIAN_LICENCE = "usr/share/doc/python3-peachpy/copyright"
INSTRUCTION_MODULES = ("mmxsse", "mask", "fma", "avx", "generic")  # of two namesakes, the later is kept
ADVICE = """jitkern bundles PeachPy 0.2, and found no copy: {cause}
Do one of these, then install again:
  - on Debian or Ubuntu: sudo apt-get install python3-peachpy
  - anywhere: unpack Debian's python3-peachpy package and set JITKERN_PEACHPY_DIR to that folder
  - install a jitkern wheel or sdist that was built elsewhere, since both carry PeachPy"""


def build_wheel(*args: Any, **kwargs: Any) -> str:
    bundle_peachpy()
    split_instructions()
    precompile()
    return build_meta.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    bundle_peachpy()
    split_instructions()
    precompile()
    return build_meta.build_editable(*args, **kwargs)


def build_sdist(*args: Any, **kwargs: Any) -> str:
    bundle_peachpy()
    split_instructions()
    return build_meta.build_sdist(*args, **kwargs)


def bundle_peachpy() -> None:
    """Fill the bundle from the first source that has PeachPy. A bundle that is already there is kept."""
    if named := os.environ.get("JITKERN_PEACHPY_DIR"):
        copy_into_bundle(*find_in(Path(named)))
    elif (BUNDLE / "LICENSE").exists():
        return
    elif Path("/", DEBIAN_CODE).exists() and Path("/", DEBIAN_LICENCE).exists():
        copy_into_bundle(Path("/", DEBIAN_CODE), Path("/", DEBIAN_LICENCE))
    else:
        with tempfile.TemporaryDirectory() as folder:
            copy_into_bundle(*find_in(download_debian_package(Path(folder))))


def find_in(folder: Path) -> tuple[Path, Path]:
    """Return PeachPy's code and licence, in an unpacked Debian package or a built copy of its source."""
    for code in (folder / DEBIAN_CODE, folder / "peachpy", folder):
        if (code / "x86_64" / "avx.py").exists():
            debian_licences = [parent / DEBIAN_LICENCE for parent in code.resolve().parents]
            licences = [*code.parent.glob("LICENSE*"), *code.glob("LICENSE*"), *debian_licences]
            if licence := next(filter(Path.is_file, licences), None):
                return code, licence
            raise SystemExit(ADVICE.format(cause=f"there is no LICENSE file beside {code}"))
    raise SystemExit(ADVICE.format(cause=f"{folder} holds no peachpy/x86_64/avx.py"))


def download_debian_package(folder: Path) -> Path:
    """Unpack python3-peachpy under `folder`. With lists and a cache of its own, apt needs no root."""
    for name in ("lists/partial", "cache"):
        (folder / name).mkdir(parents=True)
    apt = ["apt-get", f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}/cache"]
    try:
        # An unrelated repository may fail to update; the download tells whether that mattered.
        subprocess.run([*apt, "update"], capture_output=True, check=False)
        subprocess.run([*apt, "download", "python3-peachpy"], cwd=folder, capture_output=True, check=True)
        subprocess.run(
            ["dpkg-deb", "-x", *folder.glob("*.deb"), folder / "root"], capture_output=True, check=True
        )
    except FileNotFoundError as error:
        raise SystemExit(ADVICE.format(cause=f"there is no {error.filename} to fetch it with")) from None
    except subprocess.CalledProcessError as error:
        raise SystemExit(ADVICE.format(cause=error.stderr.decode(errors="replace").strip())) from None
    return folder / "root"


def copy_into_bundle(code: Path, licence: Path) -> None:
    # Staged first, so that a failed copy leaves an earlier bundle whole.
    with tempfile.TemporaryDirectory(dir=BUNDLE.parent) as folder:
        staged = Path(folder, "bundle")
        shutil.copytree(code, staged / "peachpy", ignore=shutil.ignore_patterns("__pycache__"))
        for source in staged.glob("peachpy/parse.py"):  # Python warns of the escapes in one of its strings
            source.write_text(source.read_text().replace(r'+ "\(.*', r'+ r"\(.*'))
        shutil.copyfile(licence, staged / "LICENSE")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        staged.rename(BUNDLE)


def split_instructions() -> None:
    """Give each instruction's class a file of its own, so that a process loads only those that it uses."""
    folder = BUNDLE / "instructions"
    folder.mkdir(exist_ok=True)
    for module in INSTRUCTION_MODULES:
        source = (BUNDLE / "peachpy" / "x86_64" / f"{module}.py").read_text()
        for rest in source.split("\nclass ")[1:]:
            (folder / f"{rest.partition('(')[0]}.py").write_text(f"class {rest}")


def precompile() -> None:
    """Compile to bytecode now, since Python may be unable to save it later."""
    compileall.compile_dir(PACKAGE, quiet=2, rx=re.compile("_bundled"))
    # Not tied to file times, which a wheel does not keep. Some installers compile nothing themselves.
    compileall.compile_dir(BUNDLE, quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
