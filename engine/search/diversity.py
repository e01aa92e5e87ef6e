"""The hint that asks for a step unlike those already tried at a node."""

import json

from engine.core.messages import Message
from engine.core.tree import Node
from engine.formats.pack import Pack, fill


def diversity_hint(node: Node, pack: Pack) -> Message | None:
    """List the first call of each earlier branch. There is no hint if none of them made a call."""
    tried = []
    for branch in node.children:
        while not branch.results and branch.children:
            branch = branch.children[0]
        if branch.reply and branch.results:
            call = (pack.written(branch.reply).calls or branch.reply.calls)[0]
            output = pack.result(branch.results[0].text)
            value = {} if pack.own else {"mento-carlo-action-value": 0.0}
            tried.append({"name": call.name, "arguments": call.arguments, "function_output": output, **value})
    if not tried:
        return None
    observation = fill(pack.retry_observation, observation=pack.result(node.results[-1].text)) if node.results else ""
    return Message("user", fill(pack.retry, calls=json.dumps(tried, indent=2), observation=observation))
