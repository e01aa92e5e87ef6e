"""Prometheus metrics: those of one replica, and their sum over all replicas."""

import time
from collections.abc import Iterable
from copy import copy

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from engine.core.model import Completion, Model, Request, close
from engine.search.rules import Counts
from engine.web.replies import Gate

#: A replica that is silent for this long has ended. Its counters still count, and its gauges do not.
SILENCE_SECONDS = 15
_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self, gate: Gate) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"toolgrove_{name}", about, labels, registry=registry)

        for name, about, read in (
            ("queue_waiting", "Requests that wait for their turn", lambda: gate.waiting),
            ("queue_running", "Searches and completions in progress", lambda: gate.running),
            ("queue_capacity", "Requests that may run or wait", lambda: gate.capacity),
            ("agent_replicas", "Agent replicas that are up", lambda: 1),
        ):
            Gauge(f"toolgrove_{name}", about, registry=registry).set_function(read)
        self.errors = counter("errors", "Requests that were refused or failed", "status")
        self._searches = counter("searches", "Searches, by how they ended", "stop")
        self._runs = counter("runner_calls", "Calls of a local model, by its runner and what slows that", "runner")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not")
        self._cached = counter("cache_hit_tokens", "Prompt tokens that the prefix cache held")
        self._generated = counter("completion_tokens", "Generated tokens")
        self._tool_calls = counter("tool_calls", "Tool calls of the searches that have ended")
        self._tool_errors = counter("tool_errors", "Tool calls that gave an error")
        self._search_seconds, self._model_seconds = (
            Histogram(f"toolgrove_{name}_seconds", f"The time of one {what}", registry=registry, buckets=_BUCKETS)
            for name, what in (("search", "search, without its wait"), ("model", "model call"))
        )

    def searched(self, stop: str, counts: Counts, seconds: float) -> None:
        self._searches.labels(stop).inc()
        self._tool_calls.inc(counts.tool_calls)
        self._tool_errors.inc(counts.tool_errors)
        self._search_seconds.observe(seconds)

    def completed(self, completion: Completion, seconds: float) -> None:
        if completion.runner:
            self._runs.labels(completion.runner).inc()
        self._prompt.inc(completion.usage.prompt)
        self._cached.inc(completion.usage.cached)
        self._generated.inc(completion.usage.completion)
        self._model_seconds.observe(seconds)

    def snapshot(self) -> list[Metric]:
        return list(self._registry.collect())


class MeteredModel:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._model = model
        self._metrics = metrics

    async def complete(self, request: Request) -> Completion:
        started = time.monotonic()
        completion = await self._model.complete(request)
        self._metrics.completed(completion, time.monotonic() - started)
        return completion

    async def aclose(self) -> None:
        await close(self._model)


class Totals:
    """Keeps each replica's latest snapshot, so that a scrape gives the same sums whichever replica it reaches."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, list[Metric]]] = {}

    async def report(self, replica: str, snapshot: list[Metric]) -> bytes:
        """Returns the sums, in Prometheus's text format."""
        self._latest[replica] = time.monotonic(), snapshot
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        sums: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
        for reported, snapshot in self._latest.values():
            ended = time.monotonic() - reported > SILENCE_SECONDS
            for family in snapshot:
                if family.name not in families:
                    families[family.name] = copy(family)
                    families[family.name].samples = []
                for sample in () if ended and family.type == "gauge" else family.samples:
                    key = family.name, sample.name, tuple(sample.labels.items())
                    sums[key] = sums.get(key, 0) + sample.value
        for (owner, name, labels), value in sums.items():
            if not name.endswith("_created"):
                families[owner].add_sample(name, dict(labels), value)
        return families.values()
