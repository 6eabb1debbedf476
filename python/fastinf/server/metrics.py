"""Prometheus metrics, with vLLM's names under the prefix `fastinf_`."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fastinf.engine.engine import Engine

_PREFIX = "fastinf"
_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 3, 5, 7.5)]

# For each field of the engine's `Stats`: the metric's name and its help.
_GAUGES = {
    "running": ("num_requests_running", "Sequences in the engine's passes."),
    "waiting": ("num_requests_waiting", "Sequences that wait for a pass or for pages."),
    "cache_usage": ("kv_cache_usage_perc", "The share of pages that sequences hold, from 0 to 1."),
}
_COUNTERS = {
    "preemptions": ("num_preemptions", "Times that a sequence gave up its pages."),
    "prefix_queries": ("prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "prefix_hits": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "generated_tokens": ("generation_tokens", "Tokens generated."),
    "drafted_tokens": ("spec_decode_num_draft_tokens", "Drafted tokens that were checked."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Drafted tokens that were right."),
    "passes": ("passes", "Forward passes."),
    "pass_seconds": ("pass_seconds", "Time in the model and the sampler."),
    "loop_seconds": ("loop_seconds", "Time that the engine's loop was busy, passes included."),
}


class Metrics:
    """One server's registry, with the metrics that every kind of model has."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self.counter("http_responses", "Responses.", "path", "status")
        self.latency = self.histogram("e2e_request_latency_seconds", "Time to a whole answer.")

    def counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, namespace=_PREFIX, registry=self.registry)

    def histogram(self, name: str, description: str) -> Histogram:
        options: dict[str, Any] = {"namespace": _PREFIX, "registry": self.registry}
        return Histogram(name, description, buckets=_SECONDS, **options)


class EngineCollector(Collector):
    """Reads the engine's statistics at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, description) in table.items():
                yield family(f"{_PREFIX}_{name}", description, value=getattr(stats, field))
