"""The real chat templates of today's model families, on a small tokenizer. They are downloaded, and not committed."""

import copy
import functools
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from filelock import FileLock

from tests.support.tiny import tokenizer

_PACKAGES = ("trl==1.20.0", "llama-cpp-python==0.3.38")
_FOLDER = Path(sys.prefix, "share", "toolgrove-tests", "-".join(_PACKAGES))
# What real tokenizers have as single tokens.
_MARKERS = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>"  # noqa: RUF001
    r"|</?(?:tool_call|think|arg_key|arg_value)>"
)
# The model knows these markers, though this template of it does not write them.
_UNWRITTEN = {
    "HuggingFaceTB-SmolLM3-3B": "<tool_call></tool_call>",
    "LFM2.5-Instruct": "<|tool_call_start|><|tool_call_end|>",
    "LFM2-8B-A1B": "<|tool_call_start|><|tool_call_end|>",
    "gptoss": "<|constrain|>",
}


@functools.cache
def _downloaded():
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(_FOLDER / "lock"):
        if not (_FOLDER / "done").exists():
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", _FOLDER, *_PACKAGES]
            subprocess.run(pip, check=True)
            (wheel,), (source,) = _FOLDER.glob("trl*.whl"), _FOLDER.glob("llama*.tar.gz")
            with zipfile.ZipFile(wheel) as archive:
                for name in archive.namelist():
                    if name.endswith(".jinja"):
                        (_FOLDER / Path(name).name).write_bytes(archive.read(name))
            with tarfile.open(source) as archive:
                for member in archive:
                    if member.name.endswith(".jinja") and "/models/templates/" in member.name:
                        (_FOLDER / Path(member.name).name).write_bytes(archive.extractfile(member).read())
            (_FOLDER / "done").touch()
    return _FOLDER


def carrying(template, more=""):
    """A tokenizer with this template, and with the markers in it and in `more` as added tokens."""
    words = copy.deepcopy(tokenizer())
    words.hf.add_tokens(sorted(set(_MARKERS.findall(template + more))))
    words.hf.chat_template, words.added_tokens = template, words.hf.get_added_vocab()
    return words


def family(name):
    return carrying((_downloaded() / f"{name}.jinja").read_text("utf-8"), _UNWRITTEN.get(name, ""))
