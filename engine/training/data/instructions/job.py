"""Instruction generation from start to end. Where the model runs is the caller's choice."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from engine.core.errors import InputError
from engine.core.loops import run_to_end
from engine.core.model import Request, close
from engine.runs.assembly import build_model, settle
from engine.runs.episode import DEFAULT_IN_FLIGHT
from engine.runs.identity import model_identity
from engine.runs.plan import Plan, model_fields, plan_tools
from engine.runs.progress import progress
from engine.runs.records import Record
from engine.training.data.instructions.catalog import read_catalog, read_collections
from engine.training.data.instructions.folder import GenerationFolder
from engine.training.data.instructions.sampling import Division, Sample, divide, draw_samples
from engine.training.data.instructions.similarity import near_duplicates
from engine.training.data.instructions.writing import (
    EXAMPLE_QUERIES,
    MAX_IN_REPLY,
    Reply,
    ask,
    read_drafts,
    request_for,
)
from engine.training.data.rows import digest
from engine.training.data.settings import GenerationSettings

#: Sends the requests, and reports each one's key and reply. The text is the folder's name.
Asker = Callable[[Plan, str, Mapping[str, Request], Callable[[str, Reply], None]], None]
Json = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """`queries` counts by split, and the others by reason. A `failed` sample is asked for again by a rerun."""

    folder: str
    model: str
    samples: int
    resumed: int
    queries: dict[str, int]
    dropped_queries: dict[str, int]
    dropped_samples: dict[str, int]
    failed: dict[str, int]
    held_out_tools: list[str]
    held_out_categories: list[str]
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return bool(self.queries) and not self.failed


def generate_with(settings: GenerationSettings, asker: Asker) -> Generation:
    if not settings.output_dir:
        raise InputError("--output_dir is needed: the folder for the query files")
    folder, shared = GenerationFolder(settings.output_dir), settings.shared
    division, samples, warnings = _samples(settings)
    plan = replace(plan_tools(shared), **model_fields(shared))
    model = model_identity(plan)
    # The requests have wording of their own, and no attempt to end.
    plan = replace(settle(plan), pack=plan.pack)
    with folder.opened():
        return _generate(settings, asker, folder, plan, model, division, samples, warnings)


def _generate(
    settings: GenerationSettings,
    asker: Asker,
    folder: GenerationFolder,
    plan: Plan,
    model: str,
    division: Division,
    samples: list[Sample],
    warnings: list[str],
) -> Generation:
    shared = settings.shared
    endpoint = None if "endpoint" in shared.unchanged else plan.endpoint
    identity = repr((model, plan.format, plan.pack, shared.grammar, shared.dtype))
    identity += "" if shared.reasoning is None else f", reasoning {shared.reasoning}"
    requests = (request_for(sample, settings.queries_per_sample, shared) for sample in samples)
    keyed = {digest(identity, repr(request)): request for request in requests}
    replies = {} if settings.overwrite else {key: reply for key in keyed if (reply := folder.reply(key, endpoint))}
    resumed = len(replies)
    if pending := {key: request for key, request in keyed.items() if key not in replies}:
        with progress(len(keyed), resumed, hidden=shared.disable_tqdm) as show:

            def report(key: str, reply: Reply) -> None:
                replies[key] = reply
                if not reply.error:
                    folder.keep(key, reply, plan.endpoint)
                show(Record(query_id=key, status="failed" if reply.error else "answered"))

            asker(plan, folder.name, pending, report)

    answered = [(sample, replies[key]) for sample, key in zip(samples, keyed, strict=True)]
    splits, dropped = _sift([(s, r) for s, r in answered if not (r.error or r.problem)], settings.max_similarity)
    result = Generation(
        folder=folder.name,
        model=model,
        samples=len(samples),
        resumed=resumed,
        queries={split: len(queries) for split, queries in splits.items()},
        dropped_queries=dict(Counter(entry["reason"] for entry in dropped)),
        dropped_samples=dict(Counter(reply.problem for _, reply in answered if reply.problem)),
        failed=dict(Counter(reply.error for _, reply in answered if reply.error)),
        held_out_tools=sorted({tool.name for tool in division.unseen_tools}),
        held_out_categories=sorted({tool.category for tool in division.unseen_categories}),
        warnings=warnings,
    )
    # An outage must not cost the files of an earlier run.
    if splits or not result.failed:
        folder.finish(splits, dropped, asdict(result))
    return result


def ask_here(plan: Plan, name: str, requests: Mapping[str, Request], report: Callable[[str, Reply], None]) -> None:
    """An `Asker` that runs the model in this process."""

    async def run() -> None:
        model, queue, secrets = build_model(plan), iter(requests.items()), plan.secrets()

        async def work() -> None:
            for key, request in queue:
                report(key, await ask(model, request, secrets))

        try:
            await asyncio.gather(*(work() for _ in range(plan.settings.num_thread or DEFAULT_IN_FLIGHT)))
        finally:
            await close(model)

    run_to_end(run())


def _samples(settings: GenerationSettings) -> tuple[Division, list[Sample], list[str]]:
    tools, warnings = read_catalog(settings.shared.tool_root_dir, settings.api_files)
    collections, unknown = read_collections(settings.collections, tools) if settings.collections else (None, [])
    division = divide(tools, settings.hold_out, settings.shared.seed)
    samples, empty = draw_samples(division, collections, settings)
    if not samples:
        raise InputError(f"{len(tools)} tools are too few for {' and '.join(settings.groups)}; try --groups G1")
    return division, samples, warnings + unknown + empty


def _sift(answered: Sequence[tuple[Sample, Reply]], threshold: float) -> tuple[dict[str, list[Json]], list[Json]]:
    """The queries by split, and the dropped ones. Of near-duplicates the first stays, whatever its split."""
    drafts = [(s, place, d) for s, reply in answered for place, d in enumerate(read_drafts(s, reply))]
    dropped = [{"split": s.split, "query": d.query, "reason": d.fault} for s, _, d in drafts if d.fault]
    drafts = [entry for entry in drafts if not entry[2].fault]
    texts = [*EXAMPLE_QUERIES, *(draft.query for _, _, draft in drafts)]
    copies = near_duplicates(texts, threshold)
    splits: dict[str, list[Json]] = {}
    listed: dict[int, list[Json]] = {}
    for index, (sample, place, draft) in enumerate(drafts, len(EXAMPLE_QUERIES)):
        if index in copies:
            reason = "it is a near-duplicate"
            dropped.append({"split": sample.split, "query": draft.query, "reason": reason, "of": texts[copies[index]]})
            continue
        if sample.number not in listed:
            listed[sample.number] = [api.listed() for api in sample.apis]
        splits.setdefault(sample.split, []).append(
            {
                "query_id": sample.number * MAX_IN_REPLY + place,
                "query": draft.query,
                "relevant APIs": [[api.entry.tool_name, api.entry.api_name] for api in draft.relevant],
                "api_list": listed[sample.number],
            }
        )
    return splits, dropped
