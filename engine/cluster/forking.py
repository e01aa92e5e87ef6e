"""The embedded Ray's workers are forks of a process that has already imported Ray's libraries and ours.

A job starts up to seven workers, and each would spend seconds on the same imports. A second server, forked from the
first, imports torch and transformers for the model's replicas while Ray and Serve start. A third does so for Ray
Train's processes, once the first of them is asked for. All only save time: a worker that no server answers for starts
in Ray's own way.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from engine.cluster import fork_client
from engine.cluster.ray_internals import SERVE_ACTORS, forget_authentication, training_variables
from engine.core.options import environment

_MODEL_SERVER, _TRAINING_SERVER = "TOOLGROVE_MODEL_FORK_SERVER", "TOOLGROVE_TRAINING_FORK_SERVER"
_FOR_MODELS = ("engine.models.local.runtime", "engine.models.local.loading", "transformers.modeling_layers")
_FOR_TRAINING = ("ray.train.torch", "engine.cluster.training", "engine.training.learner")
_FOR_OTHERS = ("ray.data", "engine.cluster.services")
# The package comes from where this process has it. The collector need not look at what imports make.
_START = (
    "import gc, sys; gc.disable(); sys.path.insert(0, sys.argv[1]); import engine; del sys.path[0]; "
    "from engine.cluster.forking import serve; serve(*map(int, sys.argv[2:]))"
)


@contextmanager
def fork_servers(variables: dict[str, str], *, model: bool) -> Iterator[list[str]]:
    """Yields the arguments to give Python before those of a worker. Imports see the `variables`."""
    if sys.platform != "linux":
        yield []
        return
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="toolgrove-"))
        paths = [f"{folder}/{name}" for name in ("workers", "training", "model")[: 2 + model]]
        with ExitStack() as ours, suppress(OSError):
            listeners = [ours.enter_context(socket.create_server(path, family=socket.AF_UNIX)) for path in paths]
            numbers = [listener.fileno() for listener in listeners]
            server = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2]), *map(str, numbers)],
                # Ray gives a worker one thread too, but only once it has work.
                env={"OMP_NUM_THREADS": "1", **os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=numbers,
                start_new_session=True,
            )
            stack.enter_context(server)
            stack.callback(os.killpg, server.pid, signal.SIGKILL)
        stack.enter_context(environment(**dict(zip((_TRAINING_SERVER, _MODEL_SERVER), paths[1:], strict=False))))
        yield ["-I", "-S", fork_client.__file__, paths[0]]


def model_variables() -> dict[str, str]:
    """A replica with these has torch imported. It must need no GPU, since CUDA may not outlive a fork."""
    return {fork_client.SERVER: os.environ[_MODEL_SERVER]} if _MODEL_SERVER in os.environ else {}


@contextmanager
def forked_training() -> Iterator[None]:
    """Ray Train's processes that start within this have torch and DeepSpeed imported. They must need no GPU."""
    if not (server := os.environ.get(_TRAINING_SERVER)):
        yield
        return
    with training_variables({fork_client.SERVER: server}):
        yield


def serve(usual: int, training: int, model: int | None = None) -> None:
    """Takes listening sockets. The servers end when their standard input does, which is when the driver has."""
    _import([*SERVE_ACTORS, "engine.cluster.deployments"])
    modules = {usual: _FOR_OTHERS, training: _FOR_TRAINING} | ({} if model is None else {model: _FOR_MODELS})
    own = next((number for number in modules if number != usual and not os.fork()), usual)
    for number in modules.keys() - {own}:
        os.close(number)
    if own == training:
        os.environ["DS_ACCELERATOR"] = "cpu"
        if sys.stdin in select.select([own, sys.stdin], [], [])[0]:
            os._exit(0)
    _fork_workers(own, modules[own])


def _import(modules: Iterable[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    gc.freeze()


def _fork_workers(number: int, modules: Iterable[str]) -> None:
    _import(modules)
    # The system then clears away the workers that end.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=number)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        link = listener.accept()[0]
        if not os.fork():
            listener.close()
            return _work(link)
        link.close()
    os._exit(0)


def _work(link: socket.socket) -> None:
    """Become the process that the client would have been. Whichever of the two ends takes the other with it."""
    command, variables, folder = json.loads(link.makefile("rb").readline())
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(os.devnull, "rb") as null:
        os.dup2(null.fileno(), 0)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    forget_authentication()
    # Python's own generator is seeded anew by the fork.
    importlib.import_module("numpy.random").seed()
    gc.enable()

    def watch() -> None:
        with suppress(OSError):
            link.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    link.sendall(b"+")
    threading.Thread(target=watch, daemon=True).start()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
