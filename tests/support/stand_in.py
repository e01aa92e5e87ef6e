"""Acts as `vllm serve` 0.36 or `sglang serve` 1.0, with the flags, routes and fields of their source.

`python stand_in.py vllm|sglang FOLDER serve ...` refuses a name that is not listed here. It notes its starts and its
requests in FOLDER, and answers from the `script` there: a list of token ids, a status, "die", "sicken" or "hang".
Between the ids of a stream, it can "wait" for a file `go` in FOLDER, "fail" with an error event, or "die".
As vLLM it also notes the `adapters` that it loads and unloads, and dies of a request whose adapter is gone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RUNTIME, FOLDER = sys.argv[1], Path(sys.argv[2])
VLLM = RUNTIME == "vllm"
SWITCHES = (
    "enable-prompt-tokens-details disable-uvicorn-access-log enable-lora" if VLLM else "incremental-streaming-output"
)
VALUED = "host port dtype quantization " + (
    "served-model-name max-model-len hf-overrides tensor-parallel-size distributed-executor-backend max-num-seqs "
    "kv-cache-memory-bytes generation-config structured-outputs-config max-lora-rank lora-modules "
    "max-cpu-loras logprobs-mode gpu-memory-utilization"
    if VLLM
    else "model-path config device context-length json-model-override-args tp-size max-running-requests "
    "max-total-tokens lora-paths grammar-backend log-level-http"
)
FIELDS = "temperature top_k top_p min_p repetition_penalty stop stop_token_ids skip_special_tokens stream " + (
    "model prompt max_tokens seed structured_outputs logprobs return_token_ids return_tokens_as_token_ids "
    "stream_options"
    if VLLM
    else "input_ids return_logprob top_logprobs_num lora_path max_new_tokens sampling_seed ebnf"
)
CACHE_TOKENS, CACHED = 10_000, 1
# Both servers write text unescaped, and Python takes this for the end of a line.
TEXT = "\u2028"

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["serve"])
if VLLM:
    parser.add_argument("model")
for name in SWITCHES.split():
    parser.add_argument(f"--{name}", action="store_true")
for name in VALUED.split():
    parser.add_argument(f"--{name}")
flags = parser.parse_args(sys.argv[3:])
key = os.environ["VLLM_API_KEY"] if VLLM else json.loads(Path(flags.config).read_text())["api-key"]
sick = []
USAGE = {"prompt_tokens_details": {"cached_tokens": CACHED} if VLLM and flags.enable_prompt_tokens_details else None}
given = json.loads(flags.lora_modules) if VLLM and flags.lora_modules else None
adapters = {given["name"]: given["path"]} if given else {}
UPDATING = VLLM and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1"


def note(name, value):
    with (FOLDER / name).open("a") as file:
        file.write(json.dumps(value) + "\n")


def script():
    return json.loads((FOLDER / "script").read_text())


def vllm_reply(body, tokens):
    """The chosen token comes before the likeliest, which are the ids from 100 on."""
    name, logprobs = ("token_id:{}" if body["return_tokens_as_token_ids"] else "word {}").format, None
    if body["logprobs"] is not None:
        best = {name(100 + rank): -0.1 - rank / 100 for rank in range(body["logprobs"])}
        logprobs = {"token_logprobs": [-0.5] * len(tokens), "top_logprobs": [{name(id): -0.5} | best for id in tokens]}
    choice = {"token_ids": tokens if body["return_token_ids"] else None, "logprobs": logprobs, "text": TEXT}
    return {"choices": [choice], "usage": None if body["stream"] else USAGE}


def rank_of(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())["r"]


def load_lora_adapter(lora_name, lora_path):
    if lora_name in adapters:
        return 400, f"The lora adapter '{lora_name}' has already been loaded."
    if not os.path.exists(f"{lora_path}/adapter_config.json"):
        return 404, f"Loading lora {lora_name} failed: No adapter found for {lora_path}"
    if not flags.enable_lora or rank_of(lora_path) > int(flags.max_lora_rank or 16):
        return 500, f"LoRA rank {rank_of(lora_path)} is greater than max_lora_rank {flags.max_lora_rank}."
    adapters[lora_name] = lora_path
    return 200, f"Success: LoRA adapter '{lora_name}' added successfully."


def unload_lora_adapter(lora_name):
    if not adapters.pop(lora_name, None):
        return 404, f"The lora adapter '{lora_name}' cannot be found."
    return 200, f"Success: LoRA adapter '{lora_name}' removed successfully."


ADAPTER_ROUTES = {f"/v1/{route.__name__}": route for route in (load_lora_adapter, unload_lora_adapter) if UPDATING}


def sglang_reply(body, tokens):
    logprobs = {"output_token_logprobs": [[-0.5, token, None] for token in tokens]} if body["return_logprob"] else {}
    if logprobs and (count := body["top_logprobs_num"]):
        best = [[None if rank else -0.1, 100 + rank, None] for rank in range(count)]
        logprobs["output_top_logprobs"] = [best] * len(tokens)
    return {"text": TEXT, "output_ids": tokens, "meta_info": {"cached_tokens": CACHED, **logprobs}}


REPLY, LIMIT = (vllm_reply, "max_tokens") if VLLM else (sglang_reply, "max_new_tokens")


def events(body, steps):
    tokens = []
    for step in steps:
        while step == "wait" and not (FOLDER / "go").exists():
            time.sleep(0.01)
        if step == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == "fail":
            yield {"error": {"message": f"no luck for {key}"}}
            return
        if isinstance(step, int) and len(tokens) < body[LIMIT]:
            tokens.append(step)
            yield REPLY(body, [step] if VLLM or flags.incremental_streaming_output else tokens)
    if VLLM and body["stream_options"]["include_usage"]:
        yield {"choices": [], "usage": USAGE}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self.answer(503 if sick else 200, "")
        elif VLLM and self.path == "/metrics":
            self.answer(200, f'vllm:cache_config_info{{block_size="16",kv_cache_size_tokens="{CACHE_TOKENS}"}} 1.0')
        elif VLLM and self.admits("/v1/models"):
            self.answer(200, {"data": [{"max_model_len": int(flags.max_model_len)}]})
        elif not VLLM and self.admits("/server_info"):
            tokens = int(flags.max_total_tokens or CACHE_TOKENS)
            longest = min(int(flags.context_length), tokens) - 6
            self.answer(200, {"max_total_num_tokens": tokens, "max_req_input_len": longest})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        route = ADAPTER_ROUTES.get(self.path)
        if not self.admits(self.path if route else "/v1/completions" if VLLM else "/generate"):
            return
        if route:
            status, message = route(**body)
            note("adapters", body)
            self.answer(status, message if status == 200 else {"error": {"message": message}})
            return
        body |= {} if VLLM else body.pop("sampling_params")
        replies = script()["replies"]
        reply = replies[min((FOLDER / "requests").read_text().count("\n"), len(replies) - 1)]
        note("requests", body)
        if body.keys() - set(FIELDS.split()) or body["top_k"] == (-2 if VLLM else 0):
            self.answer(400, {"error": {"message": "not a request of this server's"}})
        elif VLLM and body["model"] not in (flags.served_model_name, *adapters):
            self.answer(404, {"error": {"message": f"The model `{body['model']}` does not exist."}})
        elif reply == "die" or (VLLM and not os.path.exists(adapters.get(body["model"], FOLDER))):
            os.kill(os.getpid(), signal.SIGKILL)
        elif reply == "hang":
            self.rfile.read(1)
            note("dropped", True)
        elif isinstance(reply, list) and body["stream"]:
            self.stream(events(body, reply))
        elif isinstance(reply, list):
            self.answer(200, REPLY(body, [step for step in reply if isinstance(step, int)][: body[LIMIT]]))
        else:
            sick.extend([True] * (reply == "sicken"))
            self.answer(500 if sick else reply, {"error": {"message": f"no luck for {key}"}})

    def admits(self, path):
        status = 404 if self.path != path else 401 if self.headers["Authorization"] != f"Bearer {key}" else None
        if status:
            self.answer(status, {"error": "refused"})
        return not status

    def stream(self, events):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n")
        for event in events:
            data = f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
            self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(half), half) for half in (data[:9], data[9:])))
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")

    def answer(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


# Like a worker that holds a GPU, it does not end with its parent.
worker = subprocess.Popen(["sleep", "600"])
variables = {name: value for name, value in os.environ.items() if name.startswith(("VLLM_", "SGLANG_", "DO_NOT"))}
note("starts", {"flags": vars(flags), "environment": variables, "key": key, "pids": [os.getpid(), worker.pid]})
if output := script()["start"]:
    sys.exit(output.format(key=key))
ThreadingHTTPServer((flags.host, int(flags.port)), Handler).serve_forever()
