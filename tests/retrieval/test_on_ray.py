"""Embedding, serving, open-domain search and training on one embedded Ray."""

import asyncio
import json

import httpx
import numpy as np
import psutil
import pytest

from engine.cluster.deployments import http_proxy
from engine.cluster.retriever import ROUTE, deployed_retriever
from engine.cluster.session import ray_session
from engine.core.errors import InputError
from engine.retrieval.documents import read_corpus, render
from engine.retrieval.encoder import Encoder
from engine.retrieval.index import build_index, load_encoder
from engine.retrieval.lookup import Lookup
from engine.retrieval.settings import IndexSettings, plan_retriever
from engine.web.guards import MAX_BODY_BYTES
from engine.web.options import Address
from tests.support.apis import APIS, QUESTIONS, api, write_json
from tests.support.tiny import SMALL


@pytest.fixture(scope="module", autouse=True)
def url():
    with ray_session("local"), http_proxy("127.0.0.1", 0, embedded=True) as address:
        yield address + ROUTE


def indexed(path, apis):
    """Embedded in this process, which spares starting an actor."""
    build_index(
        read_corpus([str(write_json(path, apis))], (), pytest.fail), plan_retriever(IndexSettings()), None, pytest.fail
    )
    return path


def test_ray_data_gives_each_document_its_own_vector(cli, tmp_path, tiny):
    words = ["tide", "port", "rain", "wind", "city", "price"]
    apis = [api("c", "t", f"{n}", " ".join(words[n // 6**at % 6] for at in range(4 + n % 3))) for n in range(600)]
    corpus = write_json(tmp_path / "many.json", apis)
    code, out, err = cli("retriever", "index", "--corpus", corpus, "--retrieval_model_path", tiny)
    assert (code, json.loads(out)["embedded"]) == (0, 600), err
    index = build_index(
        read_corpus([str(corpus)], (), pytest.fail),
        plan_retriever(IndexSettings(retrieval_model_path=tiny)),
        None,
        pytest.fail,
    )
    here = load_encoder(index.options).documents([render(document, "toolbench") for document in index.documents])
    assert index.fresh == 0 and np.allclose(index.vectors, here, atol=1e-5)


def test_the_deployment_batches_and_answers_as_a_local_search_does(corpus, url):
    index = build_index(read_corpus([str(corpus)], (), pytest.fail), plan_retriever(IndexSettings()), None, pytest.fail)
    lookups = [Lookup(question, 1 + at % 4, ("Beds",) * (at % 2)) for at, (question, _) in enumerate(QUESTIONS * 8)]
    expected = [[hit.document for hit in hits] for hits in index.searcher().search(lookups)]

    async def together(retriever):
        return await asyncio.gather(*map(retriever.retrieve, [Lookup(" "), *lookups]), return_exceptions=True)

    with deployed_retriever(index, "test", http=Address()) as retriever, httpx.Client(trust_env=False) as client:
        refusal, *found = asyncio.run(together(retriever))
        assert isinstance(refusal, InputError) and [[hit.document for hit in hits] for hits in found] == expected
        counts = retriever.handle.counts.remote().result()
        assert counts["batches"] < counts["lookups"] == len(lookups)

        hits = client.post(url, json={"query": QUESTIONS[1][0], "top_k": 2, "excluded_tools": ["Beds"]}).json()["hits"]
        assert [hit["api_name"] for hit in hits] == [document.api.api_name for document in expected[1]]
        for status, body, message in [
            (400, b"{", "the body"),
            (400, b'{"query": "q", "top_k": 0}', "top_k"),
            (400, b'{"query": "q", "excluded_tools": ["Nobody"]}', "not in the corpus"),
            (413, b" " * (MAX_BODY_BYTES + 1), "over the limit"),
        ]:
            reply = client.post(url, content=body)
            assert (reply.status_code, message in reply.json()["error"]) == (status, True)
        assert client.get(url).status_code == 405
        assert client.post(url, json={"query": "q"}, headers={"Host": "other.example"}).status_code == 403
        sockets = [s for child in psutil.Process().children(recursive=True) for s in child.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_the_command_serves_until_it_is_stopped(cli, tmp_path, url, monkeypatch):
    replies, allowed = [], {"Authorization": "Bearer a-token-of-some-length"}
    monkeypatch.setenv("TOOLGROVE_TOKEN", "a-token-of-some-length")

    def visit(*_):
        for headers in (allowed, {}, allowed | {"Origin": "http://other.example"}):
            replies.append(httpx.post(url, json={"query": QUESTIONS[0][0], "top_k": 3}, headers=headers))
        raise KeyboardInterrupt

    monkeypatch.setattr("engine.cli.serve.wait_at", visit)
    code, _, err = cli("retriever", "serve", "--corpus", indexed(tmp_path / "c.json", APIS))
    assert (code, [reply.status_code for reply in replies]) == (0, [200, 401, 403]), err
    assert len(replies[0].json()["hits"]) == 3


def test_an_open_domain_file_runs_through_both_deployments_with_real_models(cli, shared, serve, tmp_path):
    service = serve(lambda body: {"error": "", "response": "Well begun is half done."})
    quotes = api("Social", "Sayings", "Random quote", "A random quote about love, success or motivation.")
    code, out, err = cli(
        *("infer", "--input_query_file", shared / "data/toolbench/instruction/inference_query_demo_open_domain.json"),
        *("--corpus_tsv_path", indexed(tmp_path / "c.json", [*APIS, quotes]), "--retrieved_api_nums", 2),
        *("--model_path", SMALL, "--service_url", service.url, "--output_answer_file", tmp_path / "run"),
        *("--max_query_count", 2, "--max_new_tokens", 64, "--tool_lookups", 1, "--json"),
    )
    assert code == 0, err
    summary, answer = json.loads(out), json.loads((tmp_path / "run/82217_CoT@1.json").read_text())
    offered = [function["name"] for function in answer["answer_generation"]["function"]]
    assert (offered[0], offered[2]) == ("random_quote_for_sayings", "find_tools")
    assert summary["model_calls"] > 0 and summary["invented_calls"] == 0


def test_two_workers_train_one_model(cli, folder, tiny):
    flags = "--data_path", folder, "--model_name", tiny, "--output_path", folder / "out", "--num_workers", 2
    code, out, err = cli("retriever", "train", *flags, "--train_batch_size", 2, "--learning_rate", 3e-3, "--json")
    assert code == 0 and "epoch 5: loss" in err, err
    report = json.loads(out)
    assert report["best_epoch"] == max(report["epochs"][1:], key=lambda epoch: epoch["validation_ndcg@5"])["epoch"]
    assert not np.allclose(*(Encoder(path).questions(["tide"]) for path in (tiny, str(folder / "out"))), atol=1e-3)
