"""Write a finished search as ToolBench's `<query_id>_<method>.json`.

A node of ours is one reply. In the file it becomes a chain: a Thought, then an Action and an Action Input
for each call.
"""

import random
from collections.abc import Iterable, Sequence
from typing import Any

from engine.core.messages import Call, Message
from engine.core.task import Binding, derive_seed
from engine.core.tools import GIVE_ANSWER, Code, Observation
from engine.core.tree import Node
from engine.search.expand import Search
from engine.search.strategies import Chains, DepthFirst, Outcome

Json = dict[str, Any]
TOOLS = "toolgrove_tools"
_UNRANKED = 1000.0
_FINISHED_INPUTS = 3


def answer_name(query_id: str, method: str) -> str:
    return f"{query_id}_{method}.json"


def answer_file(
    search: Search, strategy: Chains | DepthFirst, outcome: Outcome, bindings: Iterable[Binding] = ()
) -> Json:
    """The result depends on the tree alone, so equal searches give equal bytes.

    Of the `bindings` that were called it keeps where they lead, which a function's name does not tell.
    """
    answer, compat, budget = outcome.answer, search.rules.compat, search.rules.budget
    chains = {node: _chain(node, terminal=node.code == Code.ANSWER and not compat) for node in search.root.walk()}

    def listed(leaf: Node) -> list[Json]:
        return [entry for node in leaf.path()[1:] for entry in chains[node]]

    body: Json = {"win": answer is not None}
    arguments: Json = {"single_chain_max_step": budget.depth}
    chosen = answer
    if isinstance(strategy, Chains):
        ends = [node for node in search.root.walk() if node.parent and not node.children]
        body["try_count"] = len(ends)
        body["trys"] = [{"chain": listed(end), "win": end is answer and not compat} for end in ends]
        arguments |= {"pass_at": strategy.attempts, "answer": 1}
    else:
        if answer:
            _mark_finished([*chains[search.root], *listed(answer)])
        entries = [entry for chain in chains.values() for entry in chain]
        longest = max(entry["depth"] for entry in entries) + 1
        body["tree"] = {"size": len(entries), "max_length": longest, "tree": _nest(search.root, chains)}
        arguments |= {
            "tree_beam_size": strategy.width,
            "max_query_count": budget.model_calls,
            "answer": 1,
            "with_filter": strategy.ranked,
        }
        chosen = answer or _some_give_up(search)
    body["forward_args"] = arguments
    body["compare_candidates"] = [listed(answer)] if answer else []
    body["answer_generation"] = _generation(search, chosen, tree=isinstance(strategy, DepthFirst))
    called = {call.name for node in chains if node.reply for call in node.reply.calls}
    places = {
        each.spec.name: {
            "source": each.source,
            "address": each.address,
            "effect": each.spec.effect,
            "renamed": dict(each.renamed),
        }
        for each in bindings
        if each.spec.name in called
    }
    return body | ({TOOLS: places} if places else {})


def _generation(search: Search, chosen: Node | None, *, tree: bool) -> Json:
    counts = search.meter.counts
    body: Json = {
        "valid_data": chosen is not None,
        "query_count": counts.model_calls,
        "total_tokens": counts.tokens,
        "final_answer": chosen.reply.calls[-1].arguments if chosen and chosen.reply else "",
    }
    if tree and chosen:
        body["finish_type"] = GIVE_ANSWER if chosen.code == Code.ANSWER else "give_up"
    elif tree:
        body["finish_type"] = GIVE_ANSWER if search.rules.compat else "no_answer"
    body |= {"function": [tool.schema() for tool in search.tools], "chain": []}
    if chosen or not tree:
        body["train_messages"] = train_messages(chosen) if chosen else []
    return body | {"query": search.task.query}


def _some_give_up(search: Search) -> Node | None:
    nodes = [node for node in search.root.walk() if node.code == Code.GAVE_UP]
    return random.Random(derive_seed(search.rules.seed, search.task.id)).choice(nodes) if nodes else None


def _chain(node: Node, *, terminal: bool) -> list[Json]:
    parts: list[tuple[str, str, Observation | None]] = []
    if node.reply is None:
        parts.append(("Action Input", "", None))
    else:
        if node.reply.content is not None:
            parts.append(("Thought", node.reply.content, node.fault))
        for call, result in zip(node.reply.calls, node.results, strict=True):
            parts += [("Action", call.name, None), ("Action Input", call.arguments, result)]
    chain: list[Json] = []
    for remaining, (kind, description, observation) in zip(range(len(parts) - 1, -1, -1), parts, strict=True):
        last = remaining == 0
        entry: Json = {
            "is_terminal": last and terminal,
            "pruned": last and node.pruned,
            "finished": False,
            "depth": node.depth - remaining,
            "node_type": kind,
            "description": description,
            "Elo": node.score if last and node.score is not None else _UNRANKED,
        }
        if observation:
            entry |= {"observation": observation.text, "observation_code": int(observation.code)}
            entry |= {"simulated": True} if observation.simulated else {}
        if node.reply and node.reply.reasoning and not chain:
            entry["reasoning"] = node.reply.reasoning
        entry |= {"child_count": len(node.children) if last else 1, "expand_num": node.visit if last else 0}
        chain.append(entry | ({"io_state": {}} if kind == "Action Input" else {}))
    return chain


def _mark_finished(path: Sequence[Json]) -> None:
    inputs = 0
    for entry in reversed(path):
        entry["finished"] = True
        inputs += entry["node_type"] == "Action Input"
        if inputs == _FINISHED_INPUTS:
            return


def _nest(node: Node, chains: dict[Node, list[Json]]) -> Json:
    children = [_nest(child, chains) for child in node.children]
    for entry in reversed(chains[node]):
        children = [{**entry, "children": children}]
    return children[0]


def train_messages(leaf: Node) -> list[list[Json]]:
    """One history for each reply on the path, ending at that reply and keeping only its latest hint."""
    path = leaf.path()
    parallel = any(len(node.results) > 1 for node in path)
    plain = [message_json(message, parallel) for message in path[0].messages]
    hint: list[Json] = []
    histories, hint_at = [], 0
    for node in path[1:]:
        if node.hint:
            hint, hint_at = [{**message_json(node.hint, parallel), "valid": False}], len(plain)
        reply, *after = (message_json(message, parallel) for message in node.messages)
        histories.append([*plain[:hint_at], *hint, *plain[hint_at:], reply])
        plain += [reply, *after]
    return histories


def message_json(message: Message, parallel: bool) -> Json:
    """ToolBench's `function_call` holds one call; a path with parallel calls takes StableToolBench's style."""

    def function(call: Call) -> Json:
        return {"name": call.name, "arguments": call.arguments}

    if call := message.answers:
        body = {"role": "tool" if parallel else "function", "name": call.name, "content": message.content}
        return body | ({"tool_call_id": call.id} if parallel else {})
    turn: Json = {"role": message.role, "content": message.content}
    turn |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    if message.calls and parallel:
        turn["tool_calls"] = [{"id": c.id, "type": "function", "function": function(c)} for c in message.calls]
    elif message.calls:
        turn["function_call"] = function(message.calls[0])
    return turn
