"""One update from sampled rows: their log-probabilities as they were drawn, the loss, and the passes that it takes."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from engine.models.constraint import Grammars
from engine.models.local.loading import load_model
from engine.models.local.widened import make_plain
from engine.models.sampling import end_tokens
from engine.models.tokenizer import Tokenizer
from engine.reinforcement.advantages import Row
from engine.reinforcement.plan import RlPlan
from engine.reinforcement.settings import RlSettings
from engine.training.scoring import Example, LabelScorer, shared_length

if TYPE_CHECKING:
    from engine.training.learner import Learner

#: What a worker without a pass runs, since ZeRO needs every worker in every one.
_FILLER = Row(np.zeros(2, np.int32), 1, np.full(1, np.nan, np.float32), 0.0)
#: A log-ratio is held within this, so that its exponential stays finite.
_MAX_LOG_RATIO = 5.0
#: PPO puts no upper bound on the ratio of a token that is pushed down. One that a replica's rounding made rare
#: would then outweigh a hundred others.
_DUAL_CLIP = 2.0


def deal(rows: Sequence[Row], limit: int, workers: int, *, merges: bool = True) -> tuple[list[list[Row]], int]:
    """Rows with one prefix go together, into passes that compute at most `limit` tokens. Also gives those of all."""
    ordered = sorted(rows, key=lambda row: row.tokens.tobytes())
    added = [
        len(row.tokens) - (shared_length(ordered[place - 1].tokens, row.tokens) if place and merges else 0)
        for place, row in enumerate(ordered)
    ]
    # Each worker gets an equal part of the whole, and then pays for a prefix of its own.
    part = sum(added) / workers / math.ceil(sum(added) / workers / limit)
    passes: list[list[Row]] = []
    size = total = placed = 0
    for row, more in zip(ordered, added, strict=True):
        if not passes or (more and (size + more > limit or placed >= part * len(passes))):
            passes.append([])
            size, total = len(row.tokens) - more, total + len(row.tokens) - more
        passes[-1].append(row)
        size, total, placed = size + more, total + more, placed + more
    return passes, total


def logprobs_of(rows: Sequence[Row], scorer: LabelScorer, temperature: float, allowed: torch.Tensor) -> torch.Tensor:
    """Of each token that was chosen. `allowed` has a mask for each of those that were chosen under a grammar."""
    logits, places = scorer.logits([Example(row.tokens, row.start) for row in rows])
    chosen = np.concatenate([row.chosen for row in rows])
    labels = np.concatenate([row.tokens[row.start :] for row in rows])
    held = np.concatenate([np.full(len(row.logprobs), bool(row.grammar)) for row in rows])
    places = places[torch.as_tensor(chosen)]
    scores = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(1)
    found = scores[places, torch.as_tensor(labels[chosen], dtype=torch.long)]
    if not len(allowed):
        return found
    masked = torch.as_tensor(np.flatnonzero(held[chosen]), device=found.device)
    kept = scores[places[masked]].where(allowed[:, : scores.shape[1]].to(found.device), -torch.inf)
    return found.index_add(0, masked, -kept.logsumexp(1))


def token_losses(
    now: torch.Tensor, then: torch.Tensor, advantages: torch.Tensor, settings: RlSettings
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss of each token, and whether it was clipped. `then` are the log-probabilities of the draws."""
    if settings.algorithm == "expert":
        return -now, torch.zeros_like(now)
    ratio = (now - then).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    raised, lowered = ratio.clamp(max=1 + settings.clip_high), ratio.clamp(1 - settings.clip_low, _DUAL_CLIP)
    held = torch.where(advantages > 0, raised, lowered)
    return -held * advantages, held != ratio


class Update:
    """Every worker calls it with the same rows. The loss is a mean over all their chosen tokens."""

    def __init__(self, plan: RlPlan, learner: "Learner") -> None:
        self._plan, self._settings, self._learner = plan, plan.settings, learner
        #: Without its adapter, the model is then the starting one.
        self._fresh = plan.settings.lora and plan.settings.lora_bias == "none" and not plan.checkpoint.lora_path

    def __call__(self, rows: Sequence[Row], number: int, *, watched: bool) -> dict[str, float]:
        """A step that is `watched` measures the KL divergence even without a weight, if that takes no second model."""
        settings, learner, workers = self._settings, self._learner, dist.get_world_size()
        passes, merged = deal(rows, settings.pass_tokens, workers, merges=learner.score.merges)
        own = (passes + [[_FILLER]] * (-len(passes) % workers))[dist.get_rank() :: workers]
        count = sum(int(row.chosen.sum()) for row in rows)
        with_kl = bool(settings.kl_beta) or (watched and self._fresh)
        sums, gap = torch.zeros(3, device=learner.device), torch.zeros(1, device=learner.device)
        learner.engine.train()
        for place, share in enumerate(own, 1):
            allowed = self._allowed(share)
            first = self._reference(share, allowed) if with_kl else None
            learner.engine.set_gradient_accumulation_boundary(place == len(own))
            now = logprobs_of(share, learner.score, settings.temperature, allowed)
            then = now.new_tensor(np.concatenate([row.logprobs[row.chosen] for row in share]))
            gains = now.new_tensor(np.concatenate([np.full(row.chosen.sum(), row.advantage) for row in share]))
            losses, clipped = token_losses(now, then, gains, settings)
            drift = (first - now).clamp(max=_MAX_LOG_RATIO) if first is not None else torch.zeros_like(now)
            kl = (drift.exp() - drift - 1).sum()
            loss = losses.sum() + settings.kl_beta * kl
            learner.backward(loss / count)
            sums += torch.stack([loss, clipped.sum(), kl]).detach()
            gap = torch.cat([gap, (now.detach() - then).abs()]).max()[None]
        dist.all_reduce(sums)
        dist.all_reduce(gap, dist.ReduceOp.MAX)
        means = dict(zip(("loss", "clipped", "kl")[: 2 + with_kl], (sums / count).tolist(), strict=False))
        sizes = {"trained_tokens": count, "merged_tokens": merged, "logprob_gap": gap.item()}
        return means | sizes | learner.step(means["loss"], number)

    @torch.no_grad()
    def _reference(self, rows: Sequence[Row], allowed: torch.Tensor) -> torch.Tensor:
        with self._learner.model.disable_adapter() if self._fresh else nullcontext():
            scorer = self._learner.score if self._fresh else self._starting_model
            return logprobs_of(rows, scorer, self._settings.temperature, allowed)

    @cached_property
    def _starting_model(self) -> LabelScorer:
        device, dtype = self._learner.device, str(self._learner.model.dtype).removeprefix("torch.")
        model, context = load_model(replace(self._plan.checkpoint, device="cpu", dtype=dtype))
        make_plain(model)
        return LabelScorer(model.to(device), model, device, context)

    def _allowed(self, rows: Sequence[Row]) -> torch.Tensor:
        """The grammars are followed again, since a mask for each token would be most of a rollout's size."""
        masks = []
        for row in rows:
            if row.grammar:
                constraint = self._grammars.start(row.grammar)
                for token, chosen in zip(row.tokens[row.start + row.lead :], row.chosen[row.lead :], strict=True):
                    masks += [constraint.allowed()] if chosen else []
                    constraint.accept([int(token)])
        return torch.from_numpy(np.array(masks))

    @cached_property
    def _grammars(self) -> Grammars:
        model: Any = self._learner.model
        tokenizer = Tokenizer(self._plan.checkpoint.path).hf
        vocabulary = model.config.get_text_config().vocab_size
        return Grammars(tokenizer, vocabulary, end_tokens(tokenizer, model.generation_config))
