"""Which weights to load and how, as plain data; and the checks on them that need no torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from engine.core.errors import InputError, one_line
from engine.core.mirror import on_disk

_WEIGHTS = (".safetensors", ".bin")
_SAMPLES = 16
_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """`source_length` is the context that the base model was trained with; None reads it from the model."""

    path: str
    lora_path: str | None = None
    max_length: int = 8192
    source_length: int | None = None
    stretch: bool = False
    device: str = "auto"
    dtype: str = "auto"


def fingerprint(path: str, config: str = "config.json") -> str:
    """Identify a hub model by its commit, and a folder by its configuration and samples of its weights.

    Raises `InputError` if there is no such model.
    """
    folder = Path(on_disk(path))
    if not folder.is_dir():
        return f"{path}@{_hub_commit(path, config)}"
    weights = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHTS and "model" in file.name)
    if not (folder / config).is_file():
        raise InputError(f"{path}: the folder has no {config}")
    if not weights:
        raise InputError(f"{path}: the folder has no weights (.safetensors or .bin)")
    digest = hashlib.sha256((folder / config).read_bytes())
    for file in weights:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for index in range(_SAMPLES):
                stream.seek(size * index // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _hub_commit(name: str, config: str) -> str:
    import huggingface_hub

    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise InputError(f"{name}: no such model folder")
    try:
        return Path(huggingface_hub.hf_hub_download(name, config)).parent.name[:16]
    except Exception as error:
        cause = one_line(error)[:200]
        raise InputError(f"{name}: not a folder, and the Hugging Face hub did not give it ({cause})") from None
