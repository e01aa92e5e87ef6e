"""A model that follows a script given in the query. Ray's workers load this file by its path."""

import json

from engine import Call, Completion, Message


def scene(*replies):
    """A query for `Actor`. A reply is a list of [name, arguments], or "give up"; after the last, it answers."""
    return json.dumps(replies)


class Actor:
    """It keeps its place by the request's seed, so a request that is made again gets the same reply."""

    def __init__(self):
        self._seen = {}

    async def complete(self, request):
        replies = json.loads(request.messages[1].content)
        seen = self._seen.setdefault(request.session, {})
        place = seen.setdefault(request.seed, len(seen))
        if place >= len(replies):
            calls = [("Finish", {"return_type": "give_answer", "final_answer": request.messages[-1].content})]
        else:
            calls = (
                [("Finish", {"return_type": "give_up_and_restart"})] if replies[place] == "give up" else replies[place]
            )
        return Completion(Message("assistant", None, tuple(Call(name, json.dumps(given)) for name, given in calls)))
