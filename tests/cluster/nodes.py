"""A head and two workers on this machine, each with its own network, processes, home and temporary folders.

It needs root, and must run inside `unshare --net`, so that nothing here can reach or change a real network.
"""

import json
import os
import shlex
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.fs

from tests.support.processes import BIN, ROOT, wait_until

HUB, HEAD, WORKERS = "10.77.0.1", "10.77.0.10", ("10.77.0.11", "10.77.0.12")
BUCKET = "s3://drill"
#: Only the head has it.
TOOL_KEY = "tool-key-" + os.urandom(8).hex()


def ip(words, inside=None):
    subprocess.run(
        [*(("nsenter", "--net", "--target", str(inside)) if inside else ()), "ip", *words.split()], check=True
    )


def listening(host, port):
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


class Cluster:
    def __init__(self, folder, stack):
        assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
        self.folder, self._stack, self.nodes = folder, stack, {}
        self.disk, self.work = folder / "disk", folder / "work"
        self.disk.mkdir()
        (self.work / "jobs").mkdir(parents=True)
        for job in (ROOT / "jobs").glob("*.py"):
            subprocess.run(["cp", "-p", job, self.work / "jobs"], check=True)
        for words in (
            "link set lo up",
            "link add name hub type bridge",
            f"addr add {HUB}/24 dev hub",
            "link set hub up",
        ):
            ip(words)
        os.environ.update(
            PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
            AWS_ENDPOINT_URL=f"http://{HUB}:8333",
            AWS_ACCESS_KEY_ID="drill",
            AWS_SECRET_ACCESS_KEY=os.urandom(16).hex(),
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            HF_HUB_OFFLINE="1",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=os.urandom(32).hex(),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_API_SERVER_ADDRESS=f"http://{HEAD}:8265",
            OMP_WAIT_POLICY="PASSIVE",
        )
        for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "RAY_ADDRESS"]:
            del os.environ[name]

    def start(self):
        (self.folder / "s3").mkdir()
        store = (
            f"weed server -s3 -ip={HUB} -dir={self.folder}/s3 -master.telemetry=false -master.volumeSizeLimitMB=1000"
        )
        self._spawn("s3", [*store.split(), "-volume.max=40"])
        self._node(HEAD, f"--head --num-cpus=0 --dashboard-host={HEAD} --disable-usage-stats", TOOLBENCH_KEY=TOOL_KEY)
        wait_until(lambda: listening(HEAD, 8265) and listening(HUB, 8333))
        for address in WORKERS:
            self._node(address, f"--address={HEAD}:6379 --num-cpus=1")
        self.s3 = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
        self.s3.create_dir(BUCKET.removeprefix("s3://"))
        logs = [self.folder / f"{address}.log" for address in self.nodes]
        wait_until(lambda: all("Ray runtime started" in log.read_text() for log in logs))

    def _spawn(self, name, command, **options):
        log = self._stack.enter_context((self.folder / f"{name}.log").open("w"))
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **options)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _node(self, address, flags, **own):
        disk, link = shlex.quote(str(self.disk)), "node" + address.rpartition(".")[2]
        script = (
            f"mount -t tmpfs disk {disk} && mount -t tmpfs shm /dev/shm && mount -t tmpfs hidden {self.work} && "
            f"echo {{}} > {disk}/ray_bootstrap_config.yaml && read wired && "
            f"ray start --block --node-ip-address={address} --object-store-memory=800000000 {flags}"
        )
        own |= dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR", "HF_HOME", "XDG_CACHE_HOME"), str(self.disk))
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
        env = os.environ | own | {"GLOO_SOCKET_IFNAME": "wire", "PYTHONUNBUFFERED": "1"}
        node = self.nodes[address] = self._spawn(address, [*apart, script], env=env, stdin=subprocess.PIPE)
        wait_until(lambda: os.readlink(f"/proc/{node.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        ip(f"link add name {link} type veth peer name wire netns {node.pid}")
        ip(f"link set {link} master hub up")
        for words in ("link set lo up", f"addr add {address}/24 dev wire", "link set wire up"):
            ip(words, node.pid)
        node.stdin.write(b"\n")
        node.stdin.close()

    def processes(self, title):
        """Each as (its node's address, the process)."""
        found = []
        for address, node in self.nodes.items():
            for process in psutil.Process(node.pid).children(recursive=True) if node.poll() is None else ():
                with suppress(psutil.Error):
                    if title in " ".join(process.cmdline()):
                        found.append((address, process))
        return found

    def files(self, folder):
        selector = pyarrow.fs.FileSelector(f"{BUCKET}/{folder}".removeprefix("s3://"), allow_not_found=True)
        return [info for info in self.s3.get_file_info(selector) if info.is_file]

    def read(self, info):
        with self.s3.open_input_stream(info.path) as stream:
            return stream.read()

    def submit(self, job, *flags):
        """Start `ray job submit` from the folder `work`, of which no node has a copy."""
        command = ["ray", "job", "submit", "--working-dir", ".", "--", f"jobs/{job}.py", *map(str, flags)]
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=f"{job}-", suffix=".log", delete=False) as log:
            process = subprocess.Popen(command, cwd=self.work, stdout=log, stderr=log)
        self._stack.callback(process.kill)
        process.log = Path(log.name)
        return process

    def run(self, job, *flags, codes=(0,)):
        """Returns the job's JSON summary."""
        process = self.submit(job, *flags, "--json")
        assert process.wait(1200) in codes, process.log.read_text()[-4000:]
        return json.loads([line for line in process.log.read_text().splitlines() if line.startswith('{"')][-1])

    def leaks(self, secret):
        """The logs of the live nodes and of the jobs that hold it, and Ray's list of jobs if that does."""
        disks = [Path(f"/proc/{node.pid}/root{self.disk}") for node in self.nodes.values() if node.poll() is None]
        logs = [log for disk in disks for log in disk.glob("ray/session_2*/logs/**/*") if log.is_file()]
        assert logs
        found = [str(log) for log in (*logs, *self.folder.glob("*.log")) if secret.encode() in log.read_bytes()]
        listed = subprocess.run(["ray", "job", "list"], capture_output=True, text=True, check=True).stdout
        assert "jobs/" in listed
        return [*found, *["the list of jobs"] * (secret in listed)]


@contextmanager
def three_nodes():
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="d") as folder, ExitStack() as stack:
        cluster = Cluster(Path(folder), stack)
        try:
            cluster.start()
            yield cluster
        except BaseException:
            for log in sorted(cluster.folder.glob("*.log"), key=os.path.getmtime)[-3:]:
                print(f"== {log.name}\n{log.read_text()[-3000:]}")
            raise
