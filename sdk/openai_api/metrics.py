"""What `/metrics` shows, through prometheus-client."""

import os

from forkpoint.core.results.result import Result

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""Names the folder in which workers add up their metrics. It must be set before a worker starts."""

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The metrics of one app, in a registry of their own. No label takes its value from a request."""

    def __init__(self) -> None:
        from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"forkpoint_{name}", meaning, labels, registry=self._registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"forkpoint_{name}", meaning, ["route"], buckets=_SECONDS, registry=self._registry
            )

        self.running = Gauge(
            "forkpoint_requests_running",
            "Running or waiting.",
            registry=self._registry,
            multiprocess_mode="livesum",
        )
        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._seconds = seconds("request_seconds", "From a request to the end of its reply.")
        self._first_chunk = seconds("first_chunk_seconds", "From a request to its stream's first text.")
        self._backend_requests = counter("backend_requests", "Requests to the backend, of finished calls.")
        self._tokens = counter("tokens", "Tokens of finished calls.", "kind")
        self._notes = counter("fidelity_notes", "Results that have this fidelity code.", "code")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, str(status)).inc()
        self._seconds.labels(route).observe(seconds)

    def count_first_chunk(self, route: str, seconds: float) -> None:
        self._first_chunk.labels(route).observe(seconds)

    def count_result(self, result: Result) -> None:
        self._backend_requests.inc(result.usage.requests)
        for kind in ("prompt", "cached", "kept", "discarded"):
            self._tokens.labels(kind).inc(getattr(result.usage, f"{kind}_tokens"))
        for code in result.fidelity.codes:
            self._notes.labels(code).inc()

    def exposition(self) -> tuple[str, bytes]:
        """The content type, and the body."""
        from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
        from prometheus_client.multiprocess import MultiProcessCollector

        registry = self._registry
        if SHARED_FOLDER_VARIABLE in os.environ:
            registry = CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return CONTENT_TYPE_LATEST, generate_latest(registry)
