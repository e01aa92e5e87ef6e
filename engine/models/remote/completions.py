"""Plain `/completions`, for a prompt that one of our formats has rendered."""

from engine.core.model import RETRY_TEMPERATURE
from engine.models.remote.endpoint import Endpoint
from engine.models.remote.replies import check_not_empty, read_usage
from engine.models.text import Text, TextRequest


class RemoteCompletions:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def generate(self, request: TextRequest) -> Text:
        temperature = RETRY_TEMPERATURE if request.temperature is None and request.retry else request.temperature
        body = {
            "model": self._model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens + (request.reasoning.tokens if request.reasoning else 0),
            "temperature": temperature,
            "seed": request.seed,
            "stop": request.stop or None,
        }
        reply = await self._endpoint.post("/completions", body)
        choice, usage = reply["choices"][0], read_usage(reply)
        check_not_empty(choice, choice["text"])
        return Text(choice["text"], usage, cut=choice.get("finish_reason") == "length")

    async def aclose(self) -> None:
        await self._endpoint.aclose()
