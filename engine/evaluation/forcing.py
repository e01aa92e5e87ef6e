"""A chat model that has to call the one function that it is offered."""

from typing import Any

from engine.core.errors import Outage
from engine.core.model import Model
from engine.models.remote.chat import RemoteChat
from engine.models.remote.endpoint import Endpoint
from engine.runs.plan import Plan


class _ForcingEndpoint(Endpoint):
    """A server that refuses `tool_choice` is asked without it from then on."""

    _forcing = True

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        if self._forcing:
            choice = {"type": "function", "function": {"name": body["tools"][0]["function"]["name"]}}
            try:
                return await super().post(path, body | {"tool_choice": choice})
            except Outage as error:
                if "tool_choice" not in str(error):
                    raise
                self._forcing = False
        return await super().post(path, body)


def forcing_chat(plan: Plan) -> Model:
    settings = plan.settings
    endpoint = _ForcingEndpoint(plan.credentials, retries=settings.max_retries, timeout=settings.request_timeout)
    return RemoteChat(endpoint, plan.remote_model)
