"""Finding, fetching and checking a server's models at its start, so that a request has only to load one."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from visum.adapters.sources import open_adapters
from visum.api.catalogue import installed
from visum.api.loading import check_fit, load_on
from visum.api.memory import MemoryCheck
from visum.api.memory_estimate import estimate_memory
from visum.api.model import Model, backends_of
from visum.api.profile import Profile, profile_of
from visum.api.sources import open_model
from visum.backends import Backends
from visum.backends.memory_limits import memory_limits
from visum.backends.numpy import NumpyBackend
from visum.checkpoint.catalogue import long_name
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.ollama import OllamaPair
from visum.checkpoint.pairing import GgufPair
from visum.checkpoint.sources import hub_model
from visum.engine.options import Options
from visum.errors import Error, ModelError, RequestError
from visum.preprocessing.plan import plan_within
from visum.server.settings import Settings

_USUAL_TOKENS = 4096  # of a prompt and its answer. A trained length, such as 262,144, would fill any budget
_USUAL_PICTURE = 640, 480
_SHARE_OF_MEMORY = 0.75  # the rest is for requests' pictures, and for the system
_SHARE_FOR_CACHES = 1 / 8  # of the budget, for each model


@dataclass(frozen=True)
class Wanted:
    """A model as the operator named it."""

    name: str | None  # None for the model's own
    model: str
    mmproj: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)  # `lora`, `quantize` and `chat_template`, as for `load`


@dataclass(frozen=True)
class Offer:
    name: str
    profile: Profile
    memory_bytes: int  # that it takes of the budget
    defaults: Options
    load: Callable[[], Model]  # from files that are on this machine
    hub_name: str | None = None  # it answers to this too


def name_key(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.casefold().removesuffix(":latest")


def default_budget() -> int | None:
    """None where the machine's memory cannot be found."""
    rooms = [limit.room for limit in memory_limits() if not limit.counts_maps]
    return int(_SHARE_OF_MEMORY * min(rooms)) if rooms else None


def offer_loaded(model: Model, settings: Settings) -> Offer:
    tokens = min(model.context, _USUAL_TOKENS)
    estimate = estimate_memory(model, backends_of(model), answers=settings.parallel, tokens=tokens)
    name, size = settings.alias or model.name, estimate.weights + estimate.answering
    return Offer(name, profile_of(model), size, settings.defaults, lambda: model)


@dataclass(frozen=True, kw_only=True)
class Offering:
    """What the models have in common."""

    settings: Settings
    backends: Backends
    threads: int | None
    context: int | None
    cache_mb: int  # for each model, at most
    progress: bool
    note: Callable[[str], None]

    def named(self, wanted: Sequence[Wanted]) -> list[Offer]:
        """Raises for any that cannot be served."""
        return self._agreed([self._examine(one) for one in wanted])

    def on_this_machine(self) -> list[Offer]:
        examined = []
        for found in installed():
            try:
                examined.append(self._examine(Wanted(found.name, found.model, found.mmproj)))
            except Error as error:
                self.note(f"leaving out {found.name}: {error}")
        if not examined:
            remedy = "Name one with -m, or download one with `visum pull`. `visum models` lists some."
            raise ModelError(f"no model is named, and this machine has none to serve. {remedy}")
        return self._agreed(examined)

    def _agreed(self, examined: Sequence[tuple[Offer, dict[str, Error]]]) -> list[Offer]:
        """A flag is for the models that can honour it, of which there must be one."""
        keys = [name_key(offer.name) for offer, _ in examined]
        for index, (offer, unsuited) in enumerate(examined):
            if keys[index] in keys[:index]:
                raise RequestError(f"two models are called {offer.name}. Give each a name of its own.")
            for flag, error in unsuited.items():
                if all(flag in others for _, others in examined):
                    raise error
                self.note(f"{flag} does not apply to {offer.name}.")
        return [offer for offer, _ in examined]

    def _examine(self, wanted: Wanted) -> tuple[Offer, dict[str, Error]]:
        settings, arguments = self.settings, self._fetch(wanted)
        # NumPy's back end reads no weight until it runs, so this makes every check of a load at little cost.
        with load_on(Backends([NumpyBackend()]), **arguments, progress=self.progress) as model:
            name, profile = wanted.name or model.name, profile_of(model, self.backends)
            defaults, unsuited = _suited_defaults(model, name, settings.defaults)
            context = min(self.context, model._family.decoder.context) if self.context else model.context
            tokens = context if self.context else min(context, _USUAL_TOKENS)
            estimate = estimate_memory(model, self.backends, answers=settings.parallel, tokens=tokens)
        budget = settings.memory_bytes or sys.maxsize
        if estimate.weights > budget:
            raise ModelError(
                f"{name}: its weights need {estimate.weights >> 20:,} MiB, and all models together may take "
                f"{budget >> 20:,} MiB. Raise --models-ram, or choose a smaller or quantised model."
            )
        size = estimate.weights + estimate.answering
        cache_mb = min(self.cache_mb, int(_SHARE_FOR_CACHES * budget) >> 20, max(budget - size, 0) >> 20)
        size = min(size + (cache_mb << 20), budget)  # one that takes it all runs alone
        load = partial(load_on, self.backends, **arguments, context=context, cache_mb=cache_mb)
        hub_name = long_name(wanted.model) if not wanted.name and hub_model(wanted.model) else None
        return Offer(name, replace(profile, context=context), size, defaults, load, hub_name), unsuited

    def _fetch(self, wanted: Wanted) -> dict[str, Any]:
        """Download what is missing. The arguments that it gives for `load_on` name only files."""
        adapters = open_adapters(wanted.changes.get("lora"), self.progress)
        fits = partial(check_fit, MemoryCheck(wanted.model, self.backends), adapters, wanted.changes.get("quantize"))
        source = open_model(wanted.model, wanted.mmproj, progress=self.progress, check_fit=fits)
        lora = {adapter.path.absolute(): adapter.strength for adapter in adapters}
        shared = {"threads": self.threads, "parallel": self.settings.parallel}
        return {**wanted.changes, **_files(source, wanted), "lora": lora, **shared}


def _files(source: Checkpoint | GgufPair, wanted: Wanted) -> dict[str, Any]:
    """A Path is never taken for a hub's name."""
    if isinstance(source, Checkpoint):
        return {"model": source.folder.absolute()}
    if isinstance(source, OllamaPair):  # by its name it has its Modelfile's settings, and is not downloaded either
        return {"model": wanted.model, "mmproj": wanted.mmproj}
    return {"model": source.text.path.absolute(), "mmproj": source.mmproj.path.absolute()}


def _suited_defaults(model: Model, name: str, defaults: Options) -> tuple[Options, dict[str, Error]]:
    """The server's defaults without those for an ability that the model lacks, and the errors that those gave."""
    kept, unsuited = defaults.copy(), {}
    variables = dict(kept.get("template_arguments") or {})
    if kept.get("think") and (error := _fault(model, name, Options(think=True, template_arguments=variables))):
        unsuited["--reasoning-effort" if variables.pop("reasoning_effort", None) else "--think"] = error
        del kept["think"]
        kept["template_arguments"] = variables
    if "decode" in kept and (error := _fault(model, name, Options(decode=kept["decode"]))):
        unsuited["--decode"] = error
        del kept["decode"]
    if "image_max_tokens" in kept:
        try:
            plan_within(model._family.preprocessing, _USUAL_PICTURE, kept["image_max_tokens"])
        except RequestError as too_low:
            unsuited["--image-max-tokens"] = RequestError(f"{name}: {too_low}")
            del kept["image_max_tokens"]
    if error := _fault(model, name, kept):
        raise error
    return kept, unsuited


def _fault(model: Model, name: str, options: Options) -> Error | None:
    try:
        model.stream("Hello", **options).close()
    except RequestError as error:
        return RequestError(f"{name}: {error}")
    return None
