"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from visum.engine.results import Answer, Choice

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.responses = Counter("visum_responses", "HTTP responses", ["route", "status"], registry=own)
        self.running = Gauge("visum_requests_running", "Requests that hold a slot", registry=own)
        self.waiting = Gauge("visum_requests_waiting", "Requests in the queue", registry=own)
        self.receiving = Gauge("visum_requests_receiving", "Requests whose bodies are still arriving", registry=own)
        self.sending = Gauge("visum_requests_sending", "Finished streams that clients have yet to read", registry=own)
        self.threads = Gauge("visum_job_threads", "Threads at work, also for clients that have left", registry=own)
        self.stalled = Counter("visum_stalled_connections", "Closed as their clients did nothing", registry=own)
        self.cache_bytes = Gauge("visum_cache_bytes", "Memory in each cache", ["cache"], registry=own)
        self.loaded = Gauge("visum_model_loaded", "1 for a model that is in memory", ["model"], registry=own)
        self.loads = Counter("visum_model_loads", "Loads that requests caused", ["model", "outcome"], registry=own)
        self.models_bytes = Gauge("visum_models_bytes", "What the loaded models take of their budget", registry=own)
        self.first_token = Histogram(
            "visum_first_token_seconds", "From joining the queue to the first token", buckets=_BUCKETS, registry=own
        )
        self._tokens = Counter("visum_tokens", "Tokens of finished answers", ["kind"], registry=own)
        self._seconds = Counter("visum_stage_seconds", "Time that they spent in each stage", ["stage"], registry=own)

    def count(self, answer: Answer | Choice) -> None:
        self._tokens.labels("prompt").inc(len(answer.prompt_ids))
        self._tokens.labels("cached").inc(answer.cached_tokens)
        self._tokens.labels("completion").inc(len(answer.output_ids) if isinstance(answer, Answer) else 0)
        for stage in ("encode", "prefill", "decode"):
            self._seconds.labels(stage).inc(answer.timings[f"{stage}_ms"] / 1000)
