"""A loaded model."""

import gc
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from visum.api.closing import Holders, closed_error, stand_in
from visum.api.conversation import Conversation
from visum.api.grounding import Findings, Search, gives_no_boxes, with_preview
from visum.api.handle import Progress
from visum.api.stream import Stream
from visum.api.waits import long_waits
from visum.backends import Backends
from visum.engine.answering import Answering
from visum.engine.box_decoding import choose_mode, start_strategy
from visum.engine.caches import Caches
from visum.engine.decoder_runner import DecoderRunner
from visum.engine.encoder_runner import EncoderRunner
from visum.engine.engine_thread import EngineThread
from visum.engine.messages import Images, Media, Message, Prompt, Videos, as_media, spaces_answers
from visum.engine.options import Options, check_options, with_sampling_defaults
from visum.engine.parsing import as_schema
from visum.engine.prompt import PreparedPrompt, prepare
from visum.engine.results import Answer, Choice, ToolCall
from visum.engine.scheduler import Scheduler
from visum.engine.thinking import Thinking, render_thinking
from visum.engine.tools.support import tool_support
from visum.engine.writer import Writer
from visum.errors import RequestError
from visum.families.base import Family
from visum.grounding.query import Query, check_query
from visum.media.images import ImageSource
from visum.text.template import ChatTemplate

if TYPE_CHECKING:
    from visum.api.async_stream import AsyncStream
    from visum.api.layouts import LayoutSource
    from visum.documents.pages import Document, Page
    from visum.media.files import FileSource


class Model:
    """Made by `visum.load`. Safe from several threads, whose answers then share decoder steps."""

    def __init__(
        self,
        family: Family,
        template: ChatTemplate,
        backends: Backends,
        encoder: EncoderRunner,
        decoder: DecoderRunner,
        *,
        name: str,
        context: int,
        parallel: int,
        cache_bytes: int,
        load_seconds: float,
        system: str | None = None,
    ) -> None:
        self.name = name
        self.family = family.name
        self.context = context
        self.takes_video = family.takes_video
        self.locates = family.grounding is not None
        self.locate_tasks = tuple(family.grounding.prompts) if family.grounding else ()
        self.backend = encoder.stages | decoder.stages
        self._family, self._template, self._host = family, template, backends.host
        self._backends = backends
        self._encoder, self._decoder = encoder, decoder
        self._engine = EngineThread(Scheduler(encoder, decoder, parallel, backends.turns))
        self._caches = Caches(cache_bytes)
        self._parallel = parallel
        self._load_seconds = load_seconds
        self._default_system = system
        self._holders = Holders(family, family.tokenizer, encoder, decoder, self._caches)
        self._backend_types = [type(backend) for backend in backends.chain]

    def close(self) -> None:
        """Give back the memory, the mapped files and the threads. Running answers and later calls raise a ModelError.

        It is safe from any thread, and more than once.
        """
        self._engine.close(partial(closed_error, self.name))
        self._holders.empty(self.name)
        self._family = self._template = self._host = self._backends = stand_in(self.name)
        self._caches = Caches(0)
        gc.collect()
        for backend in self._backend_types:
            backend.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name}, of the {self.family} family>"

    @property
    def cache_bytes(self) -> dict[str, int]:
        """The memory held between requests, by encoded "images" and by prompt "prefixes"."""
        return {"images": self._caches.images.nbytes, "prefixes": self._caches.prefixes.nbytes}

    @property
    def calls_tools(self) -> bool:
        """Whether it has a format of its own for tool calls, and so can decide to make one."""
        return tool_support(self._family, self._template) is not None

    def ask(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        system: str | None = None,
        raw: bool = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        """Answer a prompt: a text, a list of texts and pictures, or a list of Messages.

        `images`, and then `videos`, go before the text. Text is only text, unless `raw`: then no chat template runs,
        control tokens count, and each `<image>` places a picture.
        """
        return self.stream(prompt, images, videos=videos, system=system, raw=raw, progress=progress, **options).result()

    def stream(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        system: str | None = None,
        raw: bool = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """As `ask`, piece by piece. A bad prompt, picture or option raises here, before any work starts."""
        return self._start(prompt, as_media(images, videos), system, raw, progress, options, self._caches)

    async def ask_async(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        system: str | None = None,
        raw: bool = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        """As `ask`, without blocking the event loop. Cancelling it stops the work."""
        return await self.stream_async(
            prompt, images, videos=videos, system=system, raw=raw, progress=progress, **options
        ).result()

    def stream_async(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        videos: Videos = (),
        system: str | None = None,
        raw: bool = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> "AsyncStream":
        """As `stream`, for `async for`. A bad prompt, picture or option raises when it is first read."""
        return self._defer(
            lambda: self.stream(prompt, images, videos=videos, system=system, raw=raw, **options), progress
        )

    def ask_many(
        self,
        prompts: str | Iterable[Prompt],
        images: Images | Iterable[Images] = None,
        *,
        videos: "Videos | Iterable[Videos]" = None,
        system: str | None = None,
        raw: bool = False,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> list[Any]:
        """The Answers, in order: to each prompt, about its entry of `images`. They share steps.

        One prompt serves every entry, and one picture every prompt; `videos` pair up in the same way. With
        `return_exceptions`, a question that fails gives its visum.Error in place of an Answer, and the rest go on.
        """
        answers = self.ask_each(
            prompts, images, videos=videos, system=system, raw=raw, return_exceptions=return_exceptions, **options
        )
        return list(answers)

    def ask_each(
        self,
        prompts: str | Iterable[Prompt],
        images: Images | Iterable[Images] = None,
        *,
        videos: "Videos | Iterable[Videos]" = None,
        system: str | None = None,
        raw: bool = False,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> Generator[Any, None, None]:
        """As `ask_many`, giving each Answer when it is ready. Questions are taken as slots come free, without end."""
        from visum.api.many import answer_in_order, pair_up

        check_options(options)
        start = partial(self.stream, system=system, raw=raw, **options)
        return answer_in_order(start, pair_up(prompts, images, videos), self._parallel, return_exceptions)

    def choose(
        self,
        prompt: Prompt,
        images: Images = (),
        *,
        choices: Iterable[str],
        videos: Videos = (),
        system: str | None = None,
        raw: bool = False,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Choice:
        """How likely the model's answer is to begin with each label. Nothing is generated."""
        from visum.api.choosing import start_choosing

        return start_choosing(
            self,
            prompt,
            as_media(images, videos),
            choices=choices,
            system=system,
            raw=raw,
            progress=progress,
            **options,
        ).result()

    def chat(self, *, system: str | None = None) -> Conversation:
        """Begin a conversation of several turns."""
        return Conversation(self._start, system, self.as_message, self._defer)

    def as_message(self, answer: str, reasoning: str = "", tool_calls: Sequence[ToolCall] = ()) -> Message:
        """An answer's text as a turn of a later prompt, which then spells it as the model did.

        What the template writes around it is left out: a space before it, and the end token that `special` shows.
        """
        for token in self._family.end_tokens:
            answer = answer.removesuffix(self._family.tokenizer.piece_of(token) or "")
        text = answer.removeprefix(" ") if self._spaces_answers else answer
        return Message("assistant", text, reasoning, tuple(tool_calls))

    def locate(
        self,
        image: ImageSource,
        phrases: str | Sequence[str] = (),
        *,
        task: str = "detect",
        page: int | None = None,
        dpi: float | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Findings:
        """Boxes or points, in the pixels of the upright picture. Only for a model that `locates`.

        The task "detect" takes one phrase or several, "ocr" none, and "one", "all", "text", "gui" and "point" one.
        `page`, from 1, chooses one of a PDF or TIFF, and `dpi` is a PDF's resolution.
        """
        from visum.api.locating import read_page

        self.check_locates()
        search = plan_search(self, check_query(task, phrases), options)
        pixels = read_page(image, page, dpi)
        answer = self.ask(search.prompt, [pixels], progress=progress, **search.options)
        return with_preview(search.findings(answer, (pixels.shape[1], pixels.shape[0])), pixels)

    def read(
        self,
        path: "FileSource",
        *,
        pages: str | None = None,
        dpi: float | None = None,
        recipe: str | None = None,
        layout: "LayoutSource | None" = None,
        progress: "Callable[[Page], None] | None" = None,
        **options: Unpack[Options],
    ) -> "Document":
        """Read a PDF, a TIFF, a picture or a folder of them, by the model's recipe or the one that is named.

        `pages` chooses some, as in "1-3,7,10-". `progress` is called with each page as it finishes. A page that was
        not read well gives a warning, and has a `problem`.
        """
        from visum.api.reading import read

        return read(self, path, pages, dpi, recipe, progress, options, layout)

    def has_token(self, text: str) -> bool:
        """Whether the vocabulary has this text as one token."""
        return self._family.tokenizer.id_of(text) is not None

    def check_locates(self) -> None:
        """Raise, with the remedy, unless the model `locates`."""
        if not self.locates:
            raise RequestError(gives_no_boxes(self.name, self.family))

    @cached_property
    def _spaces_answers(self) -> bool:
        return spaces_answers(self._family, self._template)

    def _defer(self, start: Callable[[], Stream], progress: Progress | None) -> "AsyncStream":
        from visum.api.async_stream import AsyncStream

        return AsyncStream(start, progress, self._engine, self._parallel)

    def _prepare(
        self,
        prompt: Prompt,
        images: Sequence[Media],
        system: str | None,
        raw: bool,
        options: Options,
        caches: Caches,
    ) -> tuple[PreparedPrompt, list[int], Thinking]:
        """The list is a result's `prompt_ids`."""
        family = self._family
        self._holders.add(caches)
        if options.get("show_schema") and "schema" in options:
            from visum.engine.shown_schema import with_schema_shown

            prompt = with_schema_shown(prompt, options, raw)
        parts, thinking = render_thinking(
            family, self._template, prompt, images, system, raw, self._default_system, options
        )
        prepared = prepare(
            family,
            parts,
            add_bos=family.tokenizer.adds_bos and (family.raw_prompt_has_bos or not raw),
            budget=options.get("image_max_tokens"),
            context=self.context,
            vocabulary=self._decoder.vocabulary,
            host=self._host,
            cache=caches.images,
        )
        for wait in long_waits(prepared, self._encoder, self.family, budgeted="image_max_tokens" in options):
            warnings.warn(wait, stacklevel=4)
        return prepared, prepared.shown_ids(family), thinking

    def _start(
        self,
        prompt: Prompt,
        images: Sequence[Media],
        system: str | None,
        raw: bool,
        progress: Progress | None,
        given: Mapping[str, Any],
        caches: Caches,
        finished: Callable[[str, str, Sequence[ToolCall]], None] = lambda text, reasoning, tool_calls: None,
    ) -> Stream:
        started, family, vocabulary = time.perf_counter(), self._family, self._decoder.vocabulary
        options = with_sampling_defaults(check_options(given), family.generation)
        mode = choose_mode(family, options)
        caches = caches if options.get("cache_prompt", True) else Caches(0)
        prepared, prompt_ids, thinking = self._prepare(prompt, images, system, raw, options, caches)
        caller = None
        if "tools" in options:
            from visum.engine.tools.caller import open_caller

            caller = open_caller(family, self._template, options, prompt_ids, vocabulary)
        writer = Writer(family, options, prompt_ids, self.context - len(prompt_ids), vocabulary, thinking, caller)
        strategy = start_strategy(mode, family, options, prompt_ids, writer, self._decoder)
        request = Answering(prepared, writer, strategy, caches, thinking.transient_tokens)
        seconds = {"load": self._load_seconds, "preprocess": time.perf_counter() - started}

        def summarise() -> Answer:
            assert writer.finish_reason
            text, whole = writer.message_text(), writer.finish_reason == "stop" and writer.stop_string is None
            answer = Answer(
                text="".join(writer.texts),
                finish_reason=writer.finish_reason,
                prompt_ids=prompt_ids,
                image_tokens=sum(run.count for run in prepared.runs),
                cached_tokens=request.cached_tokens,
                output_ids=writer.ids,
                logprobs=writer.logprobs,
                forward_passes=request.passes,
                backend=dict(self.backend),
                timings=request.timings(seconds),
                reasoning="".join(writer.thoughts),
                draft_tokens=dict(writer.drafted),
                accepted_tokens=dict(writer.accepted),
                tool_calls=tuple(writer.tool_calls),
                stop_string=writer.stop_string,
                confidence=writer.confidence.by_field(text, whole=whole) if writer.confidence else {},
                _schema=as_schema(options["schema"]) if "schema" in options else None,
            )
            finished(text, answer.reasoning, answer.tool_calls)
            return answer

        return Stream(self._engine, request, progress, summarise)


def plan_search(model: Model, query: Query, options: Mapping[str, Any]) -> Search:
    """For front ends that read the stream themselves. It is no part of the public interface."""
    model.check_locates()
    return Search(model._family, query, options)


def may_reason(model: Model) -> bool:
    """Whether any model of its family reasons before it answers. It is no part of the public interface."""
    return model._family.reasoning_markers is not None


def backends_of(model: Model) -> Backends:
    """It is no part of the public interface."""
    return model._backends


def runners(model: Model) -> tuple[EncoderRunner, DecoderRunner]:
    """For `visum bench`, which times single steps and profiles ops. It is no part of the public interface."""
    return model._encoder, model._decoder
