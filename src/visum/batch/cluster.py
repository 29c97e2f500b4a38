"""Running a job on Ray Data. Ray schedules; only the driver writes results."""

import importlib.util
import json
import logging
import os
import socket
import statistics
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from visum.adapters.sources import strengths
from visum.api.loading import load as load_model
from visum.api.sources import open_model
from visum.batch.identity import adapter_digests, fingerprint
from visum.batch.job import Line, PageJob
from visum.batch.resume import Remaining
from visum.batch.runner import answer_items
from visum.documents.disk_set import DiskSet
from visum.documents.inputs import Item
from visum.errors import BackendError, Error, ModelError, RequestError

LOCAL = "local"  # Ray's own word for a new instance on this machine
_OBJECT_STORE_BYTES = 256 << 20  # it holds names and answers, never pixels
_CONNECT_SECONDS = 10
_ATTEMPTS = 3  # in a row
_BLOCKS_PER_ACTOR = 4  # at least, so that the actors finish together


class Actors(NamedTuple):
    """How many actors a job asks for, and what each gets."""

    number: int
    cpus: int
    gpus: int


def check_cluster(address: str, load: Mapping[str, Any]) -> None:
    """Fail early: Ray itself retries a wrong address for minutes."""
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise BackendError("--ray needs Ray Data. Install visum with its ray extra: pip install '.[ray]'")
    if ":" in (load["device"] or ""):
        raise RequestError(f"Ray gives each actor its own GPU, so it cannot use {load['device']}. Use --device cuda.")
    if address in (LOCAL, "auto"):
        return
    try:
        place = urlsplit(f"//{address}")
        if not (place.hostname and place.port) or place.path:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise BackendError(
            f"there is no Ray cluster at {address} ({error}). "
            "On a node of the cluster, give the head's HOST:PORT, or auto."
        ) from error


def plan_actors(nodes: Sequence[Mapping[str, float]], load: Mapping[str, Any]) -> Actors:
    """One actor on each GPU or else, unless `threads` is set, on each node of the usual size."""
    threads = load["threads"]
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    if not sizes:
        raise BackendError("the Ray cluster has no node with a CPU. Start a worker node.")
    with_gpus = [(cpus, gpus) for cpus, gpus in sizes if gpus]
    if load["device"] == "cuda" and not with_gpus:
        raise BackendError("the Ray cluster has no GPU. Add a node that has one, or leave out --device cuda.")
    may_use_torch = load["backend"] == "torch" or (load["backend"] == "auto" and importlib.util.find_spec("torch"))
    if with_gpus and may_use_torch and load["device"] in (None, "cuda"):
        each = threads or max(1, min(cpus // gpus for cpus, gpus in with_gpus))
        actors = Actors(sum(min(gpus, cpus // each) for cpus, gpus in with_gpus), each, 1)
    else:
        each = threads or statistics.median_high(cpus for cpus, _ in sizes)
        actors = Actors(sum(cpus // each for cpus, _ in sizes), each, 0)
    if actors.number < 1:
        raise BackendError(f"no node of the Ray cluster has {threads} CPUs for an actor. Lower -t, or leave it out.")
    return actors


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if address == LOCAL:
        # Ray reads these on import. Without the second, it listens on the network and not on the loopback.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            # Even with the dashboard and usage statistics off, this server would ask for cloud metadata.
            with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
                ray.init(LOCAL, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)
        else:
            ray.init(address, **quiet)
    except Exception as error:  # a node that starts too slowly raises a plain Exception
        raise BackendError(f"Ray cannot be reached or started: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def answer_on_ray(
    address: str, load: Mapping[str, Any], settings: Mapping[str, Any], job: PageJob, items: Remaining
) -> Generator[Line, None, None]:
    """`load` holds the arguments of `visum.load`, and `settings` the job's, with the digests of the driver's files.

    When an actor dies, what is left goes to Ray again as a new job, sized for the nodes that remain. Ray's own
    restart would wait for room on a cluster that is full, and would retry a file that kills actors without end.
    """
    received, fruitless = DiskSet(), 0
    while left := len(items) - len(received):
        waiting = (item for item in items if (item.path, item.page) not in received)
        with _connected(address):
            from ray.exceptions import RayError

            try:
                for line in _run(load, settings, job, waiting, left):
                    if received.add((line["path"], line["page"])):
                        fruitless = 0
                        yield line
            except RayError as error:
                fruitless += 1
                if fruitless == _ATTEMPTS:
                    raise BackendError(
                        f"Ray failed {_ATTEMPTS} times without progress: {str(error).strip()[-400:]}\nCheck that every "
                        "node has this version of visum and memory for the model, then run the same command again."
                    ) from error


def _run(
    load: Mapping[str, Any], settings: Mapping[str, Any], job: PageJob, items: Iterable[Item], count: int
) -> Iterator[Line]:
    import pyarrow
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a large model on a CPU can need hours for one block

    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    actors = plan_actors([node["Resources"] for node in nodes if node["Alive"]], load)
    number = min(actors.number, count)
    block_size = max(1, min(count // (number * _BLOCKS_PER_ACTOR), 2 * load["parallel"]))
    texts = map(json.dumps, items)  # Arrow's strings cannot hold a file name that is not UTF-8
    blocks = [pyarrow.table({"item": block}) for block in iter(lambda: list(islice(texts, block_size)), [])]
    # Ray 2.64 is to drop max_restarts, with no named successor; pyproject.toml holds it back.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    answers = ray.data.from_arrow(blocks).map_batches(
        _Actor,
        fn_constructor_args=(_portable(load) | {"threads": actors.cpus}, settings, job),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=number, initial_size=number, max_tasks_in_flight_per_actor=2
        ),
        num_cpus=actors.cpus,
        num_gpus=actors.gpus,
        max_restarts=0,
    )
    for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
        if "failure" in batch:
            raise BackendError(f"on the Ray node {batch['failure'][0]}")
        yield from map(json.loads, batch["line"])


def _portable(load: Mapping[str, Any]) -> dict[str, Any]:
    """An actor has another working folder."""

    def anywhere(name: str | os.PathLike[str]) -> str:
        path = Path(name).expanduser()
        return str(path.absolute() if path.exists() else name)

    paths = {name: anywhere(load[name]) for name in ("model", "mmproj") if load[name]}
    lora = {anywhere(name): strength for name, strength in strengths(load.get("lora"))}
    return {**load, **paths, "lora": lora}


class _Actor:
    def __init__(self, load: Mapping[str, Any], settings: Mapping[str, Any], job: PageJob) -> None:
        self._job, self._parallel = job, load["parallel"]
        self._failure = None  # sent as a row, because Ray would bury the message in tracebacks
        try:
            if fingerprint(open_model(load["model"], load["mmproj"])) != settings["model"]:
                raise ModelError(f"{load['model']} is not the driver's model. Give every node the same files.")
            if adapter_digests(load) != settings.get("lora"):
                raise ModelError("the adapters are not the driver's. Give every node the same files.")
            self._model = load_model(**load)
            job.check(self._model)
        except Error as error:
            self._failure = f"{socket.gethostname()}: {error}"

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[str]]:
        if self._failure:
            return {"failure": [self._failure]}
        items = [Item(*json.loads(text)) for text in batch["item"]]
        return {"line": [json.dumps(line) for line in answer_items(self._model, self._job, items, self._parallel)]}
