"""Join a Ray cluster, or start an embedded Ray that talks to nothing but loopback."""

import logging
import os
import secrets
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from engine.core.errors import InputError, one_line

# Turning statistics off is not enough: Ray then still posts a report that says so, and finds its own
# address by routing to a public one.
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_OBJECT_STORE_BYTES = 1 << 30


@contextmanager
def ray_session(address: str | None) -> Iterator[bool]:
    """Yields whether the Ray is embedded. One that the caller has started is used as it is, and left running."""
    import ray

    with ExitStack() as stack:
        stack.enter_context(_quiet())
        embedded = False
        if not ray.is_initialized():
            address = address or _started_here()
            embedded = address in (None, "local")
            stack.enter_context(_embedded() if embedded else _joined(str(address)))
        yield embedded


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    if "://" in address:
        raise InputError("the Ray address must be a cluster's host:port; from outside it, use `ray job submit`")
    try:
        _init(address=address)
    except Exception as error:
        raise InputError(f"no Ray cluster answers at {address}: {one_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded() -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory(prefix="toolgrove-") as home,
        patch.dict(os.environ, _LOOPBACK_ONLY | token),
        # Ray read the variable for this when it was imported.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        # Ray asks the cloud providers' metadata services where it runs, unless its home holds this file.
        # Workers get the real home back, for the model cache and for the user's tools.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        workers = {"env_vars": {"HOME": str(Path.home())}}
        try:
            with patch.dict(os.environ, HOME=home):
                os.environ.pop("RAY_ADDRESS", None)
                _init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env=workers,
                )
            yield
        finally:
            ray.shutdown()


def _init(**options: Any) -> None:
    """Ray's core reports, as an error, how Ray Data starts its actors; and it announces being told not to."""
    import ray
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    level = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    with patch.dict(os.environ, level), open(os.devnull, "wb") as null, ExitStack() as restore:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, descriptor)
            os.dup2(null.fileno(), descriptor)
        # Ray would keep the authentication mode and token of this process's first cluster.
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _started_here() -> str | None:
    """The address that `ray start` left on this machine, if that cluster still answers."""
    fallback = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    try:
        address = Path(os.environ.get("RAY_TMPDIR", fallback), "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


@contextmanager
def _quiet() -> Iterator[None]:
    """Ray's libraries set their own log levels as they start, so filters do what levels cannot."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    import ray.data
    import ray.serve  # noqa: F401

    handlers = [
        handler
        for name in ("ray", "ray.data", "ray.serve", "ray.tune")
        for handler in logging.getLogger(name).handlers
        if type(handler).__name__ != "SessionFileHandler"
    ]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        for target in (*handlers, logging.getLogger("ray.serve")):
            target.addFilter(drop)
            stack.callback(target.removeFilter, drop)
        yield
