"""Export a trajectory as ToolBench's `<query_id>_<method>.json`.

A node of ours is one reply. In the file it becomes a chain: a Thought, then an Action and an Action Input
for each call.
"""

from collections.abc import Iterator, Sequence

from engine.core.literals import Json
from engine.core.model import Call, Message
from engine.core.tools import GIVE_ANSWER, Code, Observation
from engine.core.trajectory import Node, Trajectory

TOOLS = "toolgrove_tools"
_UNRANKED = 1000.0
_FINISHED_INPUTS = 3


def answer_name(query_id: str, method: str) -> str:
    return f"{query_id}_{method}.json"


def answer_file(trajectory: Trajectory) -> Json:
    """The file holds no times, so equal searches give equal bytes.

    Fresh attempts are written as a list and not as a tree. So is a conversation, which may be too deep to nest in JSON.
    """
    root, answer, compat, search = trajectory.root, trajectory.answer, trajectory.compat, trajectory.search
    chains = {
        node: _chain(node, terminal=node.code == Code.ANSWER and node.user is None and not compat)
        for node in root.walk()
    }

    def listed(leaf: Node) -> list[Json]:
        return [entry for node in leaf.path()[1:] for entry in chains[node]]

    body: Json = {"win": answer is not None}
    arguments: Json = {"single_chain_max_step": search["depth"]}
    if "attempts" in search or any(node.user is not None for node in chains):
        ends = [node for node in root.walk() if node.parent and not node.children]
        body["try_count"] = len(ends)
        body["trys"] = [{"chain": listed(end), "win": end is answer and not compat} for end in ends]
        arguments |= {"pass_at": search.get("attempts", 1), "answer": 1}
    else:
        if answer:
            _mark_finished([*chains[root], *listed(answer)])
        entries = [entry for chain in chains.values() for entry in chain]
        longest = max(entry["depth"] for entry in entries) + 1
        body["tree"] = {"size": len(entries), "max_length": longest, "tree": _nest(root, chains)}
        arguments |= {"tree_beam_size": search.get("width"), "max_query_count": search["model_calls"], "answer": 1}
        arguments |= {"with_filter": search.get("ranked", False)}
    body["forward_args"] = arguments
    body["compare_candidates"] = [listed(answer)] if answer else []
    body["answer_generation"] = _generation(trajectory, tree="tree" in body)
    return body | ({TOOLS: trajectory.sources} if trajectory.sources else {})


def _generation(trajectory: Trajectory, *, tree: bool) -> Json:
    counts, chosen = trajectory.counts, trajectory.chosen
    body: Json = {
        "valid_data": chosen is not None,
        "query_count": counts["model_calls"],
        "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
        "final_answer": chosen.finish.arguments if chosen and chosen.calls else "",
    }
    if tree and chosen:
        body["finish_type"] = GIVE_ANSWER if chosen.code == Code.ANSWER else "give_up"
    elif tree:
        body["finish_type"] = GIVE_ANSWER if trajectory.compat else "no_answer"
    body |= {"function": [tool.schema() for tool in trajectory.tools], "chain": []}
    if chosen or not tree:
        body["train_messages"] = train_messages(chosen) if chosen else []
    return body | {"query": trajectory.query}


def _chain(node: Node, *, terminal: bool) -> list[Json]:
    parts: list[tuple[str, str, Observation | None]] = []
    if node.reply is None:
        parts.append(("Action Input", "", None))
    else:
        if node.reply.content is not None:
            parts.append(("Thought", node.reply.content, node.fault))
        for call, result in node.calls:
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
        entry |= {"user": node.user} if last and node.user is not None else {}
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
    parallel, hints = any(len(node.results) > 1 for node in leaf.path()), {id(node.hint) for node in leaf.path()}
    return [
        [message_json(each, parallel) | ({"valid": False} if id(each) in hints else {}) for each in history]
        for history in histories(leaf)
    ]


def histories(leaf: Node) -> Iterator[list[Message]]:
    """One history for each reply on the path. It ends at that reply, and keeps the latest hint as ToolBench does."""
    root, *steps = leaf.path()
    plain, hint, hint_at = list(root.messages), [], 0
    for node in steps:
        if node.hint:
            hint, hint_at = [node.hint], len(plain)
        yield [*plain[:hint_at], *hint, *plain[hint_at:], node.messages[0]]
        plain += node.messages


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
