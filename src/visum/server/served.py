"""A model as the routes see it: in the list, and in use."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from visum.api.model import Model, may_reason
from visum.api.profile import Profile
from visum.api.prompting import can_start_thinking
from visum.api.stream import Stream
from visum.engine.messages import Prompt
from visum.engine.options import Options
from visum.server.errors import blaming
from visum.server.fields import OtherFields
from visum.server.options import read_options
from visum.server.requests import Generation


@dataclass(frozen=True)
class Listed:
    name: str
    profile: Profile
    loaded: bool
    expires: float | None  # when it leaves if nobody asks it, in seconds since the epoch. None if it stays or is out
    memory_bytes: int  # that it takes of the budget when it is loaded


@dataclass(frozen=True)
class Served:
    """It stays loaded until the request's ticket, or that ticket's `pin`, ends."""

    name: str
    model: Model
    defaults: Options
    other_fields: OtherFields

    async def options(self, request: Generation, further: Mapping[str, Options] = {}) -> Options:
        """On a thread: a request may bring a whole vocabulary of biases, or a long schema."""
        self.other_fields.check(request.other_fields, may_reason=may_reason(self.model))
        options = await asyncio.to_thread(read_options, request, self.defaults, further)
        if options.get("think") and not can_start_thinking(self.model, options):
            del options["think"]  # apps ask it of every model, and here it changes nothing
        return options

    def open(self, prompt: Prompt, options: Options, *, cached: bool = True, raw: bool = False) -> Stream:
        with blaming(None):
            return self.model.stream(prompt, raw=raw, **(options | Options(cache_prompt=cached)))
