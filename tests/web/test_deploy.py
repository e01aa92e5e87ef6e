"""The example's config through `serve deploy`, on a cluster, with a scripted model and a real retriever."""

import subprocess
from contextlib import ExitStack, suppress

import httpx
import yaml

from engine.retrieval.settings import SMALL_MODEL
from tests.support import serving
from tests.support.processes import BIN, ROOT, free_port, ray_head, wait_until
from tests.support.serving import events, metric


def test_the_example_deploys_retrieves_and_scales_with_the_load(tmp_path):
    config = yaml.safe_load((ROOT / "examples/serve.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    arguments = config["applications"][0]["args"]
    del arguments["task"]
    arguments |= {"backbone_model": f"{serving.__file__}:Guide", "corpus": serving.__file__}
    arguments |= {"num_thread": 4, "encoder": SMALL_MODEL, "index_dir": str(tmp_path / "indexes")}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))

    with ray_head() as env, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
        address = env["RAY_API_SERVER_ADDRESS"]
        deploy = [BIN / "serve", "deploy", "--address", address, tmp_path / "serve.yaml"]
        sent = subprocess.run(deploy, env=env, capture_output=True, text=True, timeout=200)
        assert sent.returncode == 0, sent.stderr[-3000:]

        def replicas():
            headers = {"Authorization": f"Bearer {env['RAY_AUTH_TOKEN']}"}
            state = httpx.get(f"{address}/api/serve/applications/", headers=headers, timeout=60).json()
            application = state["applications"]["toolgrove"]
            assert application["status"] != "DEPLOY_FAILED", application["message"]
            return {name: part["target_num_replicas"] for name, part in application["deployments"].items()}

        def ready():
            with suppress(httpx.TransportError):
                return replicas() and client.get("/readyz").status_code == 200

        wait_until(ready, 400)
        assert replicas() == {"agent": 1, "model": 1, "retriever": 1, "hub": 1}
        hits = client.post("/retrieve", json={"query": "When is the water highest in Brest?"}).json()["hits"]
        assert [hit["api_name"] for hit in hits] == ["tide", "echo"]
        [tool] = events(client, "When is high tide?", "/search/stream", top_k=1)[0]["tools"]
        assert tool["name"] == "tide" and tool["score"] > 0

        with ExitStack() as load:
            for number in range(8):
                load.enter_context(client.stream("POST", "/stream", json={"text": f"hang {number}"}))
            wait_until(lambda: replicas()["model"] == 2 and metric(client, "agent_replicas") == 2)
            assert {metric(client, 'searches_total{stop="answer"}') for _ in range(6)} == {1}
