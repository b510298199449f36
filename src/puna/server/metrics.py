"""Prometheus metrics, served at /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from puna.protocol import Done
from puna.runtime.interface import Runtime, sum_stats_by_model
from puna.server.request_record import RequestRecord

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_MODEL_LABELS = 100  # further models share the label `other`, which is no model's name since it has no tag

_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_ENGINE_COUNTERS = {
    "prompt_tokens": "Prompt tokens computed in prefill",
    "cached_tokens": "Prompt tokens served from the prefix cache",
    "reply_tokens": "Output tokens",
    "forced_tokens": "Output tokens forced by a constraint",
    "drafted_tokens": "Draft tokens proposed by speculative decoding",
    "accepted_tokens": "Draft tokens accepted by the target model",
    "steps": "Forward passes",
    "preemptions": "Sequences whose KV cache was freed and recomputed",
}
_ENGINE_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences waiting to be scheduled",
    "cache_bytes": "KV cache bytes held by running requests and cached prefixes",
}


class Metrics(Collector):
    """No label takes a client's text: `model` is a stored model's name, and `route` is a path template."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._registry = registry = CollectorRegistry()
        self._model_labels: set[str] = set()
        self._request_counter = Counter(
            "puna_http_requests", "Completed HTTP requests", ("route", "status", "model"), registry=registry
        )
        self._failure_counter = Counter(
            "puna_http_failures", "Failed or rejected HTTP requests", ("cause",), registry=registry
        )
        self._token_counter = Counter(
            "puna_request_tokens", "Tokens of finished or cancelled requests", ("model", "kind"), registry=registry
        )
        self._request_latency = Histogram(
            "puna_http_request_seconds",
            "Time to the last byte of a response",
            ("route", "model"),
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._first_token_latency = Histogram(
            "puna_first_token_seconds", "Time to first token", ("model",), registry=registry, buckets=_LATENCY_BUCKETS
        )
        self._queue_latency = Histogram(
            "puna_queue_seconds",
            "Time that a sequence waited to be scheduled",
            ("model",),
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._token_latency = Histogram(
            "puna_output_token_seconds",
            "Mean time per output token of a reply, after its first token",
            ("model",),
            registry=registry,
            buckets=_TOKEN_LATENCY_BUCKETS,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record_first_token(self, model_name: str, seconds: float) -> None:
        self._first_token_latency.labels(self._get_model_label(model_name)).observe(seconds)

    def record_request(self, route: str, record: RequestRecord) -> None:
        model = self._get_model_label(record.model) if record.model and record.is_stored_model else ""
        self._request_counter.labels(route, record.status, model).inc()
        self._request_latency.labels(route, model).observe(record.elapsed_seconds)
        if record.cause:
            self._failure_counter.labels(record.cause).inc()
        if not record.has_model_output:
            return
        for kind, token_count in record.count_tokens().items():
            self._token_counter.labels(model, kind).inc(token_count)
        for result in record.results:
            self._queue_latency.labels(model).observe(result.queue_duration)
            if isinstance(result, Done) and result.reply_tokens > 1 and result.reply_duration:
                self._token_latency.labels(model).observe(result.reply_duration / (result.reply_tokens - 1))

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        runtime_stats = self._runtime.get_stats()
        yield GaugeMetricFamily("puna_requests", "Requests in progress or queued", runtime_stats.requests)
        models = sum_stats_by_model(
            (self._get_model_label(name), stats) for name, stats in runtime_stats.models.items()
        )
        loads = {label: stats.loads for label, stats in models.items()}
        yield _build_family(CounterMetricFamily, "loads", "Models loaded", loads)
        crashes = {label: stats.crashes for label, stats in models.items()}
        yield _build_family(CounterMetricFamily, "worker_crashes", "Workers that exited unexpectedly", crashes)
        for family_type, help_texts in ((CounterMetricFamily, _ENGINE_COUNTERS), (GaugeMetricFamily, _ENGINE_GAUGES)):
            for name, help_text in help_texts.items():
                values = {label: getattr(stats.engine, name) for label, stats in models.items()}
                yield _build_family(family_type, name, help_text, values)
        sizes = {
            self._get_model_label(model.resolved_model.name): model.resident_bytes
            for model in self._runtime.list_loaded_models()
        }
        yield _build_family(GaugeMetricFamily, "model_memory_bytes", "Resident memory of a model's worker", sizes)

    def _get_model_label(self, model_name: str) -> str:
        if len(self._model_labels) < MAX_MODEL_LABELS:
            self._model_labels.add(model_name)
        return model_name if model_name in self._model_labels else "other"


def _build_family(
    family_type: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help_text: str,
    values_by_model: dict[str, int],
) -> Metric:
    family = family_type(f"puna_{name}", help_text, labels=["model"])
    for model, value in values_by_model.items():
        family.add_metric([model], value)
    return family
