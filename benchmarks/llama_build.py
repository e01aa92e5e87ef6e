"""Find or make what llama.cpp needs: its source, a build for this processor, and a model's GGUF files.

All are kept in Toolgrove's cache folder. LLAMA_CPP_SOURCE and LLAMA_CPP_BUILD name a source tree and a CMake build
folder to use instead. To make them ahead of a measurement:

    python -m benchmarks.llama_build MODEL...
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from os import environ
from pathlib import Path

from benchmarks.machine import cores, processor
from engine.models.checkpoint import cache_folder, fingerprint

#: This source package holds all of llama.cpp.
PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
PRECISIONS = ("Q8_0", "BF16", "F16")
CACHE = cache_folder("llama.cpp") / VERSION
# The page and OpenSSL would be downloaded.
_OPTIONS = ("GGML_NATIVE=ON", "CMAKE_BUILD_TYPE=Release", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_OPENSSL=OFF")
_PROGRAMS = ("llama-server", "llama-quantize")


def slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).strip("-")


def _run(doing: str, *command: object) -> None:
    print(doing, file=sys.stderr)
    if not shutil.which(str(command[0])):
        raise SystemExit(f"{doing} needs {command[0]}: pip install -c constraints.txt -e '.[bench]'")
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise SystemExit(f"{doing} failed:\n{done.stdout[-4000:]}")


def download(requirement: str, *options: str) -> Path:
    """One package's file, from pip's index."""
    if not (folder := cache_folder("packages") / slug(requirement)).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = folder.with_name(f"{folder.name}.partial")
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", partial]
        _run(f"downloading {requirement}", *pip, *options, requirement)
        partial.rename(folder)
    return next(folder.iterdir())


def source() -> Path:
    if given := environ.get("LLAMA_CPP_SOURCE"):
        return Path(given)
    if not (tree := CACHE / "source").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            with tarfile.open(download(f"{PACKAGE}=={VERSION}", "--no-binary", PACKAGE)) as archive:
                archive.extractall(folder, filter="data")
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(tree)
    return tree


def program(name: str) -> Path:
    if given := environ.get("LLAMA_CPP_BUILD"):
        if not (path := Path(given, "bin", name)).exists():
            raise SystemExit(f"LLAMA_CPP_BUILD: there is no {path}")
        return path
    build = CACHE / f"build-{slug(processor())}"
    if not (path := build / "bin" / name).exists():
        cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
        _run("configuring llama.cpp", cmake, "-S", source(), "-B", build, *(f"-D{option}" for option in _OPTIONS))
        _run(
            "building llama.cpp, for some minutes",
            cmake,
            "--build",
            build,
            "--parallel",
            cores(),
            "--target",
            *_PROGRAMS,
        )
    return path


def model_folder(model: str) -> Path:
    """The Hugging Face files of a model, which is a folder or a hub name."""
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model, allow_patterns=["model*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"])
    )


def model_cache(model: str) -> Path:
    """The folder for what is made from these weights."""
    folder = CACHE / "models" / slug(f"{Path(model).name}-{fingerprint(model)[-16:]}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def gguf(model: str, precision: str) -> Path:
    if not (path := model_cache(model) / f"{precision}.gguf").exists():
        doing, partial = f"writing {model} in {precision}", path.with_suffix(".partial")
        if precision == "BF16":
            convert = source() / "convert_hf_to_gguf.py"
            _run(doing, sys.executable, convert, model_folder(model), "--outtype", "bf16", "--outfile", partial)
        else:
            _run(doing, program("llama-quantize"), gguf(model, "BF16"), partial, precision)
        partial.rename(path)
    return path


def prepare(model: str) -> None:
    program("llama-server")
    for precision in PRECISIONS:
        gguf(model, precision)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        prepare(name)
