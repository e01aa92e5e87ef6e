"""A marked key in every place that takes one reaches its own server, and no output, file or other server."""

import re
import shlex
import subprocess
import sys

import httpx
import pytest
import yaml

from engine.inference.plan import Settings
from tests.evaluation.scripted import verdict
from tests.support import harbour, scripted
from tests.support.authors import tool_directory
from tests.support.listed import write_json
from tests.support.processes import ROOT
from tests.support.servers import chat_reply, error, in_turn, tool_call
from tests.support.serving import command
from tests.support.training import save_model

#: Every key has this in it. Some are as short as that.
MARK = "zq"
SAID = chat_reply(content="Done.")


def keys_at(server):
    return set(
        re.findall(
            rf"{MARK}\w+", str([list(h.items()) for h in server.headers]) + str(server.paths) + str(server.bodies)
        )
    )


@pytest.mark.parametrize(
    ("environment", "base_url", "sent"),
    [
        (None, "http://127.0.0.1:1/v1", False),
        (None, "https://api.openai.com/v1", True),
        ("http://127.0.0.1:1/v1", None, True),
        ("http://127.0.0.1:1/v1", "http://127.0.0.1:1/other", True),
        ("http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1", False),
    ],
)
def test_the_environments_key_belongs_to_the_environments_endpoint(monkeypatch, environment, base_url, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("OPENAI_BASE_URL", environment or "")
    assert bool(Settings.load({"base_url": base_url}).openai_key) == sent


def test_a_config_files_key_stays_with_its_endpoint(tmp_path):
    (tmp_path / "run.yaml").write_text("base_url: http://127.0.0.1:1\nopenai_key: key")
    keys = [Settings.load({"base_url": url}, tmp_path / "run.yaml").openai_key for url in (None, "http://127.0.0.1:2")]
    assert list(map(bool, keys)) == [True, False]


@pytest.mark.parametrize("where", ["environment", "flag"])
def test_of_two_compared_models_only_its_own_gets_a_key(cli, serve, tmp_path, monkeypatch, where):
    own, other = serve(in_turn(SAID)), serve(in_turn(SAID))
    monkeypatch.setenv("OPENAI_BASE_URL", own.url)
    monkeypatch.setenv("OPENAI_API_KEY", "zqkey" if where == "environment" else "")
    models = {name: {"backbone_model": "chatgpt_function", "base_url": s.url} for name, s in (("a", own), ("b", other))}
    flags = ["--openai_key", "zqkey", "--base_url", own.url] if where == "flag" else []
    assert (
        cli(
            "evaluate",
            "calls",
            "--models",
            write_json(tmp_path / "models.yaml", models),
            "--limit",
            1,
            "--local",
            *flags,
        )[0]
        == 0
    )
    assert (keys_at(own), keys_at(other)) == ({"zqkey"}, set())


def test_no_command_shows_stores_or_misdirects_a_key(cli, serve, s3, tmp_path, monkeypatch):
    inputs, outputs, shown = tmp_path / "inputs", tmp_path / "outputs", []
    inputs.mkdir()

    def echoing(reply):
        """Like many real servers, it quotes the key in an error."""

        def handle(body):
            return (
                error(400, f"bad: {server.headers[-1].get('Authorization')}") if "refuse" in str(body) else reply(body)
            )

        server = serve(handle)
        return server

    def plays(body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        if body["messages"][-1]["role"] != "user" or not {"about", "sign", "high_for_tides"} & set(names):
            return SAID
        return chat_reply(tool_calls=[tool_call(n, "{}") for n in names if n in ("about", "sign", "high_for_tides")])

    model, pooled, judge = echoing(plays), echoing(plays), echoing(lambda body: verdict(body, "Solved"))
    simulator = echoing(lambda body: chat_reply(tool_calls=[tool_call("respond", '{"response": {"at": "noon"}}')]))
    stranger = serve(in_turn(SAID))
    service = serve(lambda body: {"error": "", "response": f"your key is {body['toolbench_key']}"})
    shop = serve(lambda body: {"path": shop.paths[-1], "key": shop.headers[-1]["X-Key"]})
    environment = {
        "OPENAI_API_KEY": "zqenvironment",
        "TOOLBENCH_KEY": "zq1",
        "RAPIDAPI_KEY": "zqrapid",
        "HARBOUR": "zq2",
    }
    for name, value in (environment | {"AWS_SECRET_ACCESS_KEY": "zqaws", "TOOLGROVE_TOKEN": "zqtoken" * 3}).items():
        monkeypatch.setenv(name, value)

    operation = {
        "operationId": "sign",
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": {"type": "object", "properties": {"a": {}}}}},
        },
    }
    write_json(
        inputs / "spec.json",
        {"openapi": "3.1.0", "servers": [{"url": shop.url}], "paths": {"/sign": {"post": operation}}},
    )
    entry = {"spec": "spec.json", "headers": {"X-Key": "zq3"}, "query": {"token": "zq4"}}
    openapi = write_json(inputs / "services.json", {"openapiServers": {"shop": entry}})
    child = {"command": sys.executable, "args": [harbour.__file__], "env": {"HARBOUR_KEY": "${HARBOUR}"}}
    mcp_file = write_json(inputs / "mcp.json", {"mcpServers": {"harbour": child}})
    mcp_command = shlex.join(
        [sys.executable, harbour.__file__, "--api-key", "zq5", "--header", "Authorization: Bearer zq6"]
    )
    api = {"category_name": "Sea", "tool_name": "tides", "api_name": "high", "required_parameters": []}
    asked = [{"query": text, "api_list": [api], "tools": ["about", "sign"]} for text in ("When?", "refuse")]
    queries = write_json(inputs / "queries.json", asked)
    pool = write_json(inputs / "pool.json", [{"api_key": "zq7", "api_base": pooled.url}])
    player = {"backbone_model": "chatgpt_function", "base_url": simulator.url, "openai_key": "zq8"}
    bucket, chat = "s3://id:zq9@bucket", ["--backbone_model", "chatgpt_function"]
    keyed = [*chat, "--base_url", model.url, "--openai_key", "zq10"]
    with_password = model.url.replace("://", "://user:zq11@")
    sources = ["--openapi", openapi, "--mcp", mcp_file, "--service_url", service.url]
    run = ["infer", "--local", "--json", "--input_query_file", queries, *sources]
    judged = ["--judge_model", "judge", "--base_url", judge.url, "--openai_key", "zq12", "--local"]
    splits = {
        n: {"input_query_file": write_json(inputs / f"{n}.json", [{"query": n, "expected": "Done"}])}
        for n in ("tune_on", "test_on")
    }
    swept = {
        "backbone_model": "chatgpt_function",
        "base_url": with_password,
        "openai_key": "zq10",
        "mcp": [mcp_command],
    }
    swept |= {"record": f"{bucket}/swept", "index_dir": f"{bucket}/index"}
    (inputs / "sweep.yaml").write_text(yaml.safe_dump({"infer": swept, **splits, "space": {"temperature": [0.5]}}))
    tools = tool_directory(inputs / "tools", 1, 1, 2)
    player_file, rows = write_json(inputs / "player.yaml", player), outputs / "rows.jsonl"
    small = save_model(inputs / "model", max_position_embeddings=8192)

    def expect(status, *words, **flags):
        code, *texts = cli(*words, *(word for name, value in flags.items() for word in (f"--{name}", value)))
        assert code == status, (words, texts)
        shown.extend(texts)

    ask, spec = (
        ["infer", "--local", "--question", "When?"],
        shop.url.replace("://", "://u:zq14@") + "/spec?api_key=zq15",
    )
    expect(1, *run, *keyed, output_answer_file=f"{bucket}/run", record=f"{bucket}/recording")
    expect(2, *run, *chat, base_url=with_password, seed=1, output_answer_file=f"{bucket}/run")
    expect(1, *run, *chat, "--simulate", api_pool_file=pool, simulator=player_file, output_answer_file=outputs / "sim")
    expect(0, *ask, *chat, base_url=stranger.url, mcp=mcp_command, output_answer_file=outputs / "stranger")
    expect(2, *ask, *keyed, mcp="absent-server --token zq13")
    expect(2, *ask, *keyed, openapi=spec)
    expect(0, "tools", "list", "--json", openapi=openapi, mcp=mcp_command)
    expect(0, "tools", "call", "about", "{}", mcp=mcp_file)
    expect(0, "tools", "check", openapi=openapi)
    expect(0, "tools", "import", outputs / "sim", output=f"{bucket}/imported")
    expect(0, "format", "render", "hermes", input_query_file=inputs / "tune_on.json", tools=scripted.__file__)
    expect(1, "evaluate", f"{bucket}/run", *judged, "--json", output=f"{bucket}/scores")
    expect(0, "evaluate", "score", f"{bucket}/scores/pass_rate/run/all_run.json")
    expect(0, "evaluate", "convert", answer_dir=f"{bucket}/run", method="CoT@1", output=f"{bucket}/c.json")
    expect(0, "evaluate", "calls", "--local", *keyed, "--json", limit=1, output=f"{bucket}/calls")
    few = {"groups": "G1", "hold_out": 0, "num_samples": 1}
    expect(1, "generate", *keyed, "--local", tool_root_dir=tools, output_dir=f"{bucket}/generated", **few)
    expect(0, "preprocess", tool_data_dir=f"{bucket}/run", format="hermes", output_file=rows)
    expect(0, "train", "--local", model_name_or_path=small, data_path=rows, max_steps=1, output_dir=f"{bucket}/model")
    expect(2, "retriever", "search", "tides", corpus=f"{bucket}/corpus.tsv", index_dir=f"{bucket}/index")
    expect(2, "view", f"{bucket}/absent")
    for words in (
        ["tune", inputs / "sweep.yaml", "--output_dir", outputs / "sweep"],
        ["doctor", "--storage", f"{bucket}/probe"],
    ):
        done = subprocess.run(
            [sys.executable, "-m", "engine", *map(str, words)], capture_output=True, text=True, cwd=ROOT
        )
        assert done.returncode == 0 or words[0] == "doctor", done.stderr
        shown += [done.stdout, done.stderr]
    token = {"Authorization": f"Bearer {'zqtoken' * 3}"}
    with command(outputs, "serve", "--local", *keyed, "--openapi", openapi) as client:
        replies = [client.post("/search", json={"text": text}, headers=token) for text in ("When?", "refuse")]
        shown += [each.text for each in (*replies, client.get("/metrics", headers=token), client.get("/openapi.json"))]
    assert [each.status_code for each in replies] == [200, 502]

    files = {str(path): path.read_bytes() for path in outputs.rglob("*") if path.is_file()} | s3.objects
    texts = {name: data.decode("latin-1") for name, data in files.items()} | dict(enumerate(shown))
    every_key = re.compile(rf"\b{MARK}(?:\d\d?\b|environment|rapid|aws|token)")
    weights = (".safetensors", ".pt", ".bin")
    assert {
        name: found[0]
        for name, text in texts.items()
        if not str(name).endswith(weights) and (found := every_key.search(text))
    } == {}
    assert "[key]" in texts["run/0_CoT@1.json"] and "${MCP_KEY_1}" in (outputs / "sweep/infer.yaml").read_text()
    servers = (model, pooled, simulator, judge, stranger, service, shop)
    assert list(map(keys_at, servers)) == [{"zq10"}, {"zq7"}, {"zq8"}, {"zq12"}, set(), {"zq1"}, {"zq3", "zq4"}]


def test_the_tool_service_has_the_guards_of_serve(cli, tmp_path, monkeypatch):
    write_json(tmp_path / "recording.json", {"version": 1})
    body, token = {"category": "Sea", "tool_name": "tides", "api_name": "high"}, "a-token-of-some-length"
    with command(tmp_path, "tools", "serve", tmp_path, "--local") as client:
        url = str(client.base_url).rstrip("/")
        headers = [{}, {"Host": "other.example"}, {"Origin": "http://other.example"}]
        assert [httpx.post(url, json=body, headers=each).status_code for each in headers] == [404, 403, 403]
    assert cli("tools", "serve", tmp_path, "--host", "0.0.0.0")[0] == 2
    monkeypatch.setenv("TOOLGROVE_TOKEN", token)
    with command(tmp_path, "tools", "serve", tmp_path, "--local") as client:
        url = str(client.base_url).rstrip("/")
        headers = [{}, {"toolbench_key": "wrong"}, {"toolbench_key": token}, {"Authorization": f"Bearer {token}"}]
        assert [httpx.post(url, json=body, headers=each).status_code for each in headers] == [401, 401, 404, 404]
