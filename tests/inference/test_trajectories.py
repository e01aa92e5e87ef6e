"""What a search stores, and how other files become the same thing."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import engine
from engine.core.trajectory import Trajectory
from engine.toolbench.answers import answer_file
from engine.toolbench.converted import convert
from engine.toolbench.importer import import_answer
from tests.support import scripted
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.searching import OWN, PACK, run_search
from tests.support.tiny import save_tiny

TIDE = call("tide", port="Oban")


def reread(trajectory):
    return Trajectory.decode(json.loads(trajectory.encode()))


@pytest.mark.parametrize("method", ["CoT@3", "DFS_woFilter_w2", "DFS_w2"])
@pytest.mark.parametrize("pack", [PACK, OWN])
def test_a_stored_tree_has_the_same_histories_and_the_same_export(method, pack, monkeypatch):
    monkeypatch.setattr(scripted.Wanderer, "delay", 0)
    for seed in range(10):
        _, made, exported = run_search(scripted.Wanderer(), method, pack=pack, seed=seed, budget={"model_calls": 30})
        read = reread(made)
        assert [node.history() for node in read.nodes] == [node.history() for node in made.nodes]
        assert (read.rows(read.answer), answer_file(read)) == (made.rows(made.answer), exported)
        assert all(node.end for node in read.nodes[1:] if not node.children)
        imported = import_answer(exported)
        assert not made.chosen or convert(imported) == convert(made)
        assert sum(len(node.calls) for node in imported.nodes) == sum(len(node.calls) for node in made.nodes)


def test_it_keeps_what_the_answer_file_loses(tmp_path):
    both = reply(TIDE, call("depth", metres=1), thought="Both \ud83d.")
    both = replace(both, message=replace(both.message, reasoning="Hm."))
    model = Script(both, give_up(), reply(TIDE), reply(TIDE), answer("noon"))
    settings = {"method": "CoT@4", "single_chain_max_step": 4, "output_answer_file": tmp_path, "local": True}
    query = {"query": "When?", "expected": "noon"}
    tools = [scripted.tide, scripted.depth]
    tree = engine.infer([query], tools=tools, backbone_model=lambda: model, **settings).trajectory(0)
    first = tree.nodes[1]
    assert [node.end for node in tree.nodes[1:]] == ["depth", "gave_up", None, "depth", "answer"]
    assert (first.reply.reasoning, first.reply.content, len(first.calls)) == ("Hm.", "Both \ud83d.", 2)
    assert (first.usage.prompt, first.model_seconds >= 0, first.tool_seconds > 0) == (10, True, True)
    assert (tree.expected, tree.solved, tree.final_answer, tree.stop) == ({"answer": "noon"}, True, "noon", "answer")


def test_it_grows_in_line_with_the_depth():
    def size(steps):
        model = Script(*[reply(TIDE)] * steps, answer())
        return len(run_search(model, "CoT@1", budget={"depth": 200})[1].encode())

    assert size(80) - size(60) < 1.1 * (size(40) - size(20))


def test_a_later_format_is_refused():
    stored = json.loads(run_search(Script(answer()))[1].encode())
    with pytest.raises(ValueError, match="format 2 needs a later release"):
        Trajectory.decode(stored | {"toolgrove_trajectory": 2})


def test_token_ids_and_log_probabilities_are_the_models_own(tmp_path):
    path = save_tiny(tmp_path / "model")
    settings = {"max_new_tokens": 6, "single_chain_max_step": 2, "temperature": 1, "grammar": False, "logprobs": True}
    run = engine.infer(
        "When?", tools=[scripted.tide], model_path=path, output_answer_file=tmp_path / "run", local=True, **settings
    )
    model, (_, first, second) = transformers.AutoModelForCausalLM.from_pretrained(path), run.trajectory(0).nodes
    assert len(second.tokens.prompt) < len(first.tokens.prompt) / 4 < second.tokens.shared
    for node in (first, second):
        ids, count = torch.tensor(node.token_ids()), len(node.tokens.reply)
        expected = model(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1).gather(1, ids[-count:, None])
        assert len(ids) - count == node.usage.prompt
        assert node.tokens.logprobs == pytest.approx(expected.flatten().tolist(), abs=1e-3)


def test_an_endpoint_is_not_asked_for_token_ids_that_it_lacks(tmp_path):
    endpoint = {"backbone_model": "chatgpt_function", "base_url": "http://127.0.0.1:1"}
    with pytest.raises(engine.InputError, match="--logprobs needs a local model"):
        engine.infer("q", tools=[scripted.tide], logprobs=True, output_answer_file=tmp_path, **endpoint)
