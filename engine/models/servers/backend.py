"""The backend whose tokens a server chooses. Each goes through a `Reply`, so all runtimes end a reply alike."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import chain, count, repeat
from typing import Any

import transformers

from engine.core.errors import Outage
from engine.models.checkpoint import Checkpoint, on_disk
from engine.models.constraint import Constraint, Grammars
from engine.models.context import load_config
from engine.models.reply import Reply
from engine.models.sampling import end_tokens, sampling_for
from engine.models.servers.choice import LLAMA, SGLANG, VLLM
from engine.models.servers.llama import LlamaServer
from engine.models.servers.program import Ask, Program, Written
from engine.models.servers.server import Server
from engine.models.servers.sglang import Sglang
from engine.models.servers.vllm import Vllm
from engine.models.settings import ModelSettings
from engine.models.text import Text, TextRequest
from engine.models.tokenizer import Tokenizer, loading

_PROGRAMS: dict[str, type[Program]] = {VLLM: Vllm, SGLANG: Sglang, LLAMA: LlamaServer}
_ROPE_FIELDS = ("rope_parameters", "max_position_embeddings")
#: Tokens to ask for at first where the grammar may refuse any of them. The number doubles while it refuses none.
_FIRST_RUN = 4
#: Tokens to ask for at a time where a reply is streamed and its server cannot do that.
_STREAMED_RUN = 8


class ServerBackend:
    """Starts the server of `settings.runtime`. Raises `InputError` if that fails."""

    def __init__(
        self,
        settings: ModelSettings,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        threads: int | None = None,
        *,
        live_rank: int | None = None,
        gpu_share: float = 1,
    ) -> None:
        config, context = load_config(checkpoint)
        self._decoding = _generation_config(checkpoint.path, config)
        self._grammars: Grammars | None = None
        self._name = settings.runtime
        self._program = _PROGRAMS[settings.runtime](
            settings=settings,
            path=on_disk(checkpoint.path),
            lora_path=checkpoint.lora_path and on_disk(checkpoint.lora_path),
            config=config.get_text_config(),
            overrides=_overrides(config, load_config(Checkpoint(path=checkpoint.path))[0]),
            context=context,
            tokenizer=tokenizer,
            end_tokens=end_tokens(tokenizer.hf, self._decoding),
            threads=threads,
            live_rank=live_rank,
            gpu_share=gpu_share,
        )
        self._server = Server(self._program)
        self.capacity = self._server.room.searches

    async def generate(self, request: TextRequest) -> Text:
        with self._server.adapters.held(request.weights) as weights:
            return await self._generate(replace(request, weights=weights))

    async def _generate(self, request: TextRequest) -> Text:
        program, scored = self._program, request.alternatives is not None
        if (request.grammar or scored) and self._grammars is None:
            self._grammars = Grammars(program.tokenizer.hf, program.config.vocab_size, program.end_tokens)
        constraint = self._grammars.start(request.grammar) if request.grammar and self._grammars else None
        sent = request.grammar if program.takes_grammars else None
        spell = self._grammars.spell if scored and self._grammars else None
        options = {"constraint": constraint, "end_tokens": program.end_tokens, "jump": not sent, "spell": spell}
        reply = Reply.within(program.context, request, program.tokenizer, **options)
        sampling, seeds = sampling_for(request, self._decoding), random.Random(request.seed)
        # Each run has its own seed, so a sampled reply takes the same runs even if nobody listens.
        in_runs = not program.streams and (request.listener or (request.streamable and sampling.temperature))
        run, allowed, cached = _FIRST_RUN, None, None
        while not reply.done:
            limit, stop = reply.ahead()
            limit = min(limit, _STREAMED_RUN) if in_runs else limit
            ask = Ask(
                tokens=tuple(reply.tokens),
                limit=min(limit, run) if constraint and not sent else limit,
                sampling=sampling,
                seed=seeds.getrandbits(31),
                stop=stop,
                grammar=sent,
                allowed=allowed,
                logprobs=request.logprobs,
                alternatives=request.alternatives or 0,
                stream=program.streams and bool(request.listener),
                weights=request.weights,
            )
            take = partial(self._take, reply, ask, on_policy=request.on_policy)
            written = await self._server.write(ask, take)
            if not written.tokens:
                raise Outage(f"{self._name} wrote no token")
            cached = written.cached if cached is None else cached
            refused = take(written, 0)
            # A server's own grammar cannot be taken up again in the middle.
            if (refused and allowed is not None) or (sent and not reply.done):
                raise Outage(f"{self._name} did not keep to the grammar")
            if constraint and refused:
                run, allowed = 1, constraint.allowed()
            else:
                run, allowed = max(2 * len(written.tokens), _FIRST_RUN), None
        reply.cached = cached or 0
        return replace(reply.result(), runner=self._name)

    def _take(self, reply: Reply, ask: Ask, written: Written, first: int, *, on_policy: bool) -> bool:
        """Add the tokens from the `first` on, for as long as each follows what the reply holds.

        Says whether the grammar refused one.
        """
        start = len(ask.tokens)
        if reply.tokens[start : start + first] != written.tokens[:first]:
            return False
        logprobs = chain(written.logprobs[first:], repeat(None))
        likeliest = chain(written.likeliest[first:], repeat({}))
        for place, token, logprob, others in zip(count(start + first), written.tokens[first:], logprobs, likeliest):
            if reply.done or reply.tokens[place : place + 1] not in ([], [token]):
                break
            if place < len(reply.tokens):
                continue
            # Another release of llguidance may split the same text differently, which a mask would refuse.
            masked = not self._program.takes_grammars or token in self._program.end_tokens
            if reply.constraint and masked and not reply.constraint.allowed()[token : token + 1].any():
                return True
            forced = on_policy and reply.constraint and not _is_choice(token, reply.constraint)
            try:
                reply.take(token, None if forced else logprob)
            except RuntimeError as error:
                raise Outage(f"{self._name} did not keep to the grammar ({error})") from None
            reply.score(token, logprob, Counter(others).most_common(ask.alternatives))
        return False

    def check_health(self) -> None:
        self._server.check_health()

    async def aclose(self) -> None:
        await asyncio.to_thread(self._server.close)


def _is_choice(token: int, constraint: Constraint) -> bool:
    """Whether the token is one of several in our own mask, under which the trainer scores it."""
    allowed = constraint.allowed()
    return bool(allowed[token : token + 1].any() and allowed.sum() > 1)


def _generation_config(path: str, config: Any) -> Any:
    with loading(path):
        try:
            return transformers.GenerationConfig.from_pretrained(on_disk(path))
        except OSError:
            return transformers.GenerationConfig.from_model_config(config)


def _overrides(config: Any, stored: Any) -> dict[str, Any]:
    """The RoPE fields in which `config` differs from the model's file, nested as they are there."""
    ours, theirs = config.get_text_config(), stored.get_text_config()
    changed = {
        name: value for name in _ROPE_FIELDS if (value := getattr(ours, name, None)) != getattr(theirs, name, None)
    }
    return {"text_config": changed} if changed and ours is not config else changed
