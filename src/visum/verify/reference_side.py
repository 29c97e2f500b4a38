"""Tracing transformers, through hooks on its modules."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from jinja2 import TemplateError
from tokenizers import Tokenizer

from visum.checkpoint.folder import Checkpoint
from visum.errors import ModelError
from visum.ops.span import IMAGE_ROW
from visum.ops.tensor import Floats
from visum.verify.reference_models import reference_for
from visum.verify.reference_pixels import read_pixels
from visum.verify.reference_tower import WatchedTower
from visum.verify.trace import ANSWER_TOKENS, Question, Trace, sketch


class TransformersSide:
    def __init__(self, checkpoint: Checkpoint, image_marker: str, threads: int | None) -> None:
        """`image_marker` places the picture in a raw prompt."""
        logging: Any = transformers.logging
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        if threads:
            torch.set_num_threads(threads)
        self._folder, self._image_marker = checkpoint.folder, image_marker
        kind = reference_for(checkpoint)
        assert kind is not None
        self.name = f"transformers {transformers.__version__} in float32{kind.remark}"
        with self._explaining("load it", "Use the checkpoint's current revision, or upgrade transformers."):
            self._reference = kind(checkpoint)

    def trace(self, question: Question) -> Trace:
        reference = self._reference
        remedy = "Try another picture or prompt, without control tokens."
        with self._explaining(f"answer for {question.name}", remedy), torch.inference_mode():
            inputs = reference.inputs(question, self._image_marker)
            ids, pixels = inputs["input_ids"][0].tolist(), read_pixels(inputs, reference.patch, reference.merge)
            forward, given = partial(reference.forward, inputs), dict[str, Any]()
            tower = None if reference.tower is None else WatchedTower(reference.tower, forward)
            watching: AbstractContextManager[list[Floats]] = tower.watch() if tower else nullcontext([])
            with (
                watching as states,
                reference.decoder.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True),
            ):
                output = forward()
            logits, answer = self._continue(output)
            positions, stacked = tower.positions() if tower else None, given.get("deepstack_visual_embeds")
            return Trace(
                ids=self._marked(ids),
                views=pixels.views,
                normalised=reference.normalises,
                positions=None if positions is None else positions[pixels.rows],
                states=[state[pixels.rows] for state in states],
                features=reference.features(len(states)),
                rows=sketch(given["inputs_embeds"][0].numpy()[np.equal(ids, reference.image_id)]),
                deepstack=sketch(torch.cat(list(stacked), dim=1).numpy()) if stacked else None,
                logits=logits,
                answer=answer,
                file_ids=self._file_ids(ids),
            )

    def _continue(self, output: Any) -> tuple[Floats, list[int]]:
        """The greedy answer. `generate` would apply the checkpoint's sampling settings."""
        model = self._reference.model
        ends = np.ravel(model.generation_config.eos_token_id).tolist()
        # Some models read a placeholder as padding, even where no picture fills it.
        ends += [getattr(model.config, f"{medium}_token_id", None) for medium in ("image", "video", "audio")]
        logits, answer = [], []
        while True:
            logits.append(output.logits[0, -1].numpy())
            answer.append(int(logits[-1].argmax()))
            if answer[-1] in ends or len(answer) == ANSWER_TOKENS:
                return np.stack(logits), answer
            output = model(input_ids=torch.tensor([answer[-1:]]), cache=output.cache, use_cache=True)

    def _marked(self, ids: list[int]) -> list[int]:
        return [IMAGE_ROW if token == self._reference.image_id else token for token in ids]

    def _file_ids(self, ids: list[int]) -> list[int]:
        """Some of transformers' tokenizer classes put their own splitting rules in place of tokenizer.json's."""
        path = self._folder / "tokenizer.json"
        if not path.is_file() or min(ids) < 0:
            return []
        tokenizer = Tokenizer.from_file(str(path))
        text = tokenizer.decode(ids, skip_special_tokens=False)
        return self._marked(tokenizer.encode(text, add_special_tokens=False).ids)

    @contextmanager
    def _explaining(self, action: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, LookupError, RuntimeError, ImportError, TemplateError) as error:
            reason = str(error).strip().partition("\n")[0]
            if isinstance(error, ImportError):
                remedy = "Install visum with its verify extra: pip install '.[verify]'"
            raise ModelError(f"{self._folder}: transformers cannot {action} ({reason}). {remedy}") from error
