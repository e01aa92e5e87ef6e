"""Run `llama-server` at its best: a short trial on the work at hand chooses its settings."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.llama_build import PRECISIONS, gguf, model_cache, program, slug
from benchmarks.machine import cores, processor

Settings = dict[str, str]

CONTEXT = 8192
#: The flags to try for each setting. The trial starts from the first of each.
CHOICES = {
    "precision": PRECISIONS,
    "attention": ("--flash-attn on", "--flash-attn off"),
    "slots": ("--no-kv-unified", "--no-kv-unified --cache-ram 0", "--kv-unified --cache-ram 0"),
    "cache": ("-ctk f16 -ctv f16", "-ctk q8_0 -ctv f16", "-ctk q8_0 -ctv q8_0"),
}
#: Its default n-grams are longer than most calls of tools, so short ones are tried too.
SPECULATION = {
    "speculation": (
        "--spec-type none",
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6",
        "--spec-type ngram-mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 12",
    )
}
# A trial is ended once it has taken so many times as long as the best.
_PATIENCE = 1.25


class Failed(Exception):
    """The server did not start, or did not answer."""


@contextmanager
def llama_server(model: str, settings: Settings, slots: int, *more: str) -> Iterator[tuple[str, float]]:
    """Yields its address, and the seconds that it took to start. Each slot has a whole context."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program("llama-server"), "--model", gguf(model, settings["precision"]), *more]
    command += [word for name, flags in settings.items() if name != "precision" for word in flags.split()]
    command += ["--offline", "--no-ui", "--host", "127.0.0.1", "--port", port, "--threads", cores()]
    command += ["--cont-batching", "--cache-prompt", "--parallel", slots, "--ctx-size", slots * CONTEXT]
    # Weights that are only mapped would be read from the disk during the timing.
    command += ["--load-mode", "none"]
    url, started = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as saved,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*map(str, command), "--slot-save-path", saved], stdout=log, stderr=log) as child,
    ):
        try:
            while not _is_ready(url):
                if child.poll() is not None:
                    log.seek(0)
                    raise Failed(f"llama-server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield url, time.perf_counter() - started
        finally:
            child.kill()


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def copy_to_all_slots(url: str, slots: int) -> None:
    """Give every slot the cache of the fullest."""

    def act(slot: int, action: str, name: int) -> dict:
        asked = {"params": {"action": action}, "json": {"filename": f"{name}.bin"}}
        return httpx.post(f"{url}/slots/{slot}", **asked, timeout=None, trust_env=False).raise_for_status().json()

    fullest = max(range(slots), key=lambda slot: act(slot, "save", slot)["n_saved"])
    for slot in range(slots):
        act(slot, "restore", fullest)


def version() -> str:
    told = subprocess.run([program("llama-server"), "--version"], capture_output=True, text=True, check=True)
    return " ".join((told.stdout + told.stderr).split())


def best_settings(
    model: str, work: str, choices: dict[str, tuple[str, ...]], trial: Callable[[Settings, float | None], dict]
) -> tuple[Settings, dict[str, float | None]]:
    """Change one setting at a time, and keep each change that helps. Gives the best, and each try's time a token.

    `trial` gives the `seconds` for a sample of the `work` and the tokens `generated`, or raises `TimeoutError` after
    the seconds given. Tries are kept for this processor, model and work; delete their file to repeat them.
    """
    build = program("llama-server").stat().st_mtime_ns
    file = model_cache(model) / f"trial-{slug(f'{work}-{processor()}-{cores()}-{build:x}')}.json"
    tries = json.loads(file.read_text()) if file.exists() else {}

    def tried(settings: Settings, limit: float | None = None) -> dict | None:
        if (name := " ".join(settings.values())) not in tries:
            try:
                result = trial(settings, limit)
                tries[name] = {key: result[key] for key in ("seconds", "generated")}
            except (TimeoutError, Failed) as error:
                if limit is None:
                    raise
                print(f"llama-server's trial: {str(error).splitlines()[-1:] or 'too slow'}", file=sys.stderr)
                tries[name] = None
            print(f"llama-server's trial of {name}: {tries[name]}", file=sys.stderr)
            _keep(file, tries)
        return tries[name]

    best = {name: options[0] for name, options in choices.items()}
    for name, options in choices.items():
        for option in options[1:]:
            record, other = tried(best), best | {name: option}
            if (result := tried(other, _PATIENCE * record["seconds"])) and _pace(result) < _pace(record):
                best = other
    return best, {name: result and round(_pace(result), 2) for name, result in tries.items()}


def _pace(result: dict) -> float:
    """Milliseconds a token, since another precision may write replies of another length."""
    return 1000 * result["seconds"] / max(result["generated"], 1)


def _keep(file: Path, tries: dict) -> None:
    (partial := file.with_suffix(".partial")).write_text(json.dumps(tries, indent=1))
    partial.rename(file)
