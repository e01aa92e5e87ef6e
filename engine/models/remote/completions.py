"""Plain `/completions`, for a prompt that one of our formats has rendered."""

from engine.models.remote.endpoint import Endpoint
from engine.models.remote.replies import read_usage
from engine.models.text import Text, TextRequest


class RemoteCompletions:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def generate(self, request: TextRequest) -> Text:
        body = {
            "model": self._model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
        }
        reply = await self._endpoint.post("/completions", body | ({"stop": request.stop} if request.stop else {}))
        choice = reply["choices"][0]
        return Text(choice.get("text") or "", read_usage(reply), cut=choice.get("finish_reason") == "length")

    async def aclose(self) -> None:
        await self._endpoint.aclose()
