"""Generate queries from start to end: draw sets of APIs, ask the model, sift its drafts and store them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace

from engine.core.errors import InputError, ToolgroveError
from engine.core.job_folder import JobFolder
from engine.core.literals import Json
from engine.core.model import Completion
from engine.data.rows import digest
from engine.execution import Executor, complete_all
from engine.formats.pack import load_pack
from engine.generation import drafting
from engine.generation.catalog import own_tools, read_catalog, read_collections
from engine.generation.checking import check_queries, refuse_unsafe
from engine.generation.drafting import EXAMPLE_QUERIES, MAX_IN_REPLY, Reply, read_completion, read_drafts, request_for
from engine.generation.sampling import TRAIN, Division, Sample, divide, draw_samples, suite_samples
from engine.generation.settings import GenerationSettings
from engine.inference.plan import Plan
from engine.inference.sources import named_bindings, plan_tools
from engine.inference.tasks import Resolver
from engine.models.plan import plan_model
from engine.toolbench.subsets import SUBSETS

DROPPED, REPLIES = "dropped.jsonl", "replies"
_FILES = {split: f"{split}.json" for split in (TRAIN, *SUBSETS)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Generated:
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


class GenerationFolder(JobFolder):
    """Holds the query files, what was dropped, a summary, and the model's replies for a rerun."""

    MANIFEST, MARKER = "generation.json", "toolgrove_generation"

    def open(self) -> None:
        """Files of these names that no generation wrote, such as the benchmark's own, are never replaced."""
        if not (stored := self.manifest()) and (taken := self.sizes().keys() & {*_FILES.values(), DROPPED}):
            raise InputError(f"{self.name}: it holds {min(taken)}, which is not a generation's; choose another folder")
        self.create(REPLIES)
        if not stored:
            self.save(self.MANIFEST, {})

    def reply(self, key: str, endpoint: str | None) -> Reply | None:
        """With an `endpoint`, none that another is known to have given."""
        stored = self.load(f"{REPLIES}/{key}.json")
        fits = "text" in stored and (endpoint is None or stored.get("endpoint", endpoint) == endpoint)
        return Reply(stored["text"], stored.get("problem")) if fits else None

    def finish(self, splits: Mapping[str, Sequence[Json]], dropped: Iterable[Json], result: Generated) -> None:
        """A split without queries has no file."""
        for split, name in _FILES.items():
            if queries := splits.get(split):
                self.write(name, ("[\n" + ",\n".join(map(json.dumps, queries)) + "\n]\n").encode())
            else:
                self.delete(name)
        self.write(DROPPED, "".join(f"{json.dumps(entry)}\n" for entry in dropped).encode())
        self.save(self.MANIFEST, asdict(result))


def run_generation(settings: GenerationSettings, executor: Executor) -> Generated:
    if not settings.output_dir:
        raise InputError("--output is needed: the folder for the query files")
    if settings.scorer and not settings.check:
        raise InputError("--scorer needs --check")
    folder = GenerationFolder(settings.output_dir)
    searching = plan_tools(settings.for_search())
    division, samples, warnings = _samples(searching, settings)
    # The requests have wording of their own, and no attempt to end.
    plan = replace(plan_model(settings), pack=load_pack(settings.prompt_pack))
    identity = repr((plan.identity, plan.format, plan.pack, settings.grammar, settings.dtype))
    identity += "" if settings.reasoning is None else f", reasoning {settings.reasoning}"
    requests = (request_for(sample, settings.queries_per_sample, settings) for sample in samples)
    keyed = {digest(identity, repr(request)): request for request in requests}
    endpoint = None if "endpoint" in settings.unchanged else plan.endpoint

    def report(key: str, result: Completion | ToolgroveError) -> None:
        reply = replies[key] = read_completion(result)
        if not reply.error:
            folder.save(
                f"{REPLIES}/{key}.json", {"text": reply.text, "problem": reply.problem, "endpoint": plan.endpoint}
            )

    with folder.claimed(), executor.session(settings) if settings.check else nullcontext():
        folder.open()
        replies = {} if settings.overwrite else {key: reply for key in keyed if (reply := folder.reply(key, endpoint))}
        pending = {key: request for key, request in keyed.items() if key not in replies}
        complete_all(executor, plan, settings, folder.name, pending, report, len(replies))
        answered = [(sample, replies[key]) for sample, key in zip(samples, keyed, strict=True)]
        splits, dropped = _sift([(s, r) for s, r in answered if not (r.error or r.problem)], settings)
        failed = Counter(reply.error for _, reply in answered if reply.error)
        if settings.check and splits:
            checked = check_queries(splits, searching, settings.output_dir, executor, overwrite=settings.overwrite)
            splits, dropped, failed = checked.splits, dropped + checked.dropped, failed + checked.failed
        result = Generated(
            folder=folder.name,
            model=plan.identity,
            samples=len(samples),
            resumed=len(keyed) - len(pending),
            queries={split: len(queries) for split, queries in splits.items()},
            dropped_queries=dict(Counter(entry["reason"] for entry in dropped)),
            dropped_samples=dict(Counter(reply.problem for _, reply in answered if reply.problem)),
            failed=dict(failed),
            held_out_tools=sorted({tool.name for tool in division.unseen_tools}),
            held_out_categories=sorted({tool.category for tool in division.unseen_categories}),
            warnings=warnings,
        )
        # An outage must not cost the files of an earlier run.
        if splits or not result.failed:
            folder.finish(splits, dropped, result)
    return result


def _samples(plan: Plan, settings: GenerationSettings) -> tuple[Division, list[Sample], list[str]]:
    tools, warnings = read_catalog(settings.tool_root_dir, settings.api_files)
    if plan.suite:
        if tools:
            raise InputError("--task gives the tools; leave out --tool_root_dir and --api_files")
        samples, bindings = suite_samples(plan, settings)
        if not samples:
            raise InputError("--task: its cases have no tools")
        if settings.check:
            refuse_unsafe(plan, bindings)
        return Division([], [], []), samples, []
    if settings.check:
        refuse_unsafe(plan, Resolver(plan).everything(api.entry for tool in tools for api in tool.apis))
    if not (tools := tools + own_tools(named_bindings(plan))):
        raise InputError("give the tools to write for: --tools, --openapi, --mcp, --task or --tool_root_dir")
    collections, unknown = read_collections(settings.collections, tools) if settings.collections else (None, [])
    division = divide(tools, settings.hold_out, settings.seed)
    samples, empty = draw_samples(division, collections, settings)
    if not samples:
        raise InputError(f"{len(tools)} tools are too few for {' and '.join(settings.groups)}; try --groups G1")
    return division, samples, warnings + unknown + empty


def _sift(
    answered: Sequence[tuple[Sample, Reply]], settings: GenerationSettings
) -> tuple[dict[str, list[Json]], list[Json]]:
    """The queries by split, and the dropped ones. Of near-duplicates the first stays, whatever its split."""
    drafts = [(s, place, d) for s, reply in answered for place, d in enumerate(read_drafts(s, reply))]
    dropped = [{"split": s.split, "query": d.query, "reason": d.fault} for s, _, d in drafts if d.fault]
    drafts = [entry for entry in drafts if not entry[2].fault]
    texts = [*EXAMPLE_QUERIES, *(draft.query for _, _, draft in drafts)]
    copies = drafting.near_duplicates(texts, settings.max_similarity)
    splits: dict[str, list[Json]] = {}
    offered: dict[int, Json] = {}
    for index, (sample, place, draft) in enumerate(drafts, len(EXAMPLE_QUERIES)):
        if index in copies:
            reason = "it is a near-duplicate"
            dropped.append({"split": sample.split, "query": draft.query, "reason": reason, "of": texts[copies[index]]})
            continue
        if sample.number not in offered:
            offered[sample.number] = _offered(sample)
        splits.setdefault(sample.split, []).append(
            {
                "query_id": sample.number * MAX_IN_REPLY + place,
                "query": draft.query,
                "relevant APIs": [[api.entry.tool_name, api.entry.api_name] for api in draft.relevant],
                **offered[sample.number],
                **({"expected_calls": [{"name": name} for name in draft.names]} if settings.check else {}),
            }
        )
    return splits, dropped


def _offered(sample: Sample) -> Json:
    """The user's own tools keep their source's order, so that the queries' prompts share a prefix."""
    own = sorted((api.place, api.entry.api_name) for api in sample.apis if api.place is not None)
    fields = {
        "api_list": [api.listed() for api in sample.apis if api.place is None],
        "tools": [name for _, name in own],
    }
    # An empty setup is stated too, since a query without one gets that of the suite's first case.
    setup = {"setup": sample.case.setup} if sample.case else {}
    return {name: value for name, value in fields.items() if value} | setup
