"""Tracing transformers, through hooks on its modules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from visum.verify.reference_models import NanoLlava, Native
from visum.verify.trace import ANSWER_TOKENS, Question, Trace, sketch


class TransformersSide:
    def __init__(self, checkpoint: Checkpoint, threads: int | None) -> None:
        logging: Any = transformers.logging
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        if threads:
            torch.set_num_threads(threads)
        self._folder = checkpoint.folder
        self.name = f"transformers {transformers.__version__} in float32"
        wired = checkpoint.config.values["model_type"] == "llava-qwen2"
        if wired:
            self.name += " (its SigLIP and Qwen2, wired as nanoLLaVA)"
        with self._explaining("load it", "Use the checkpoint's current revision, or upgrade transformers."):
            self._reference = NanoLlava(checkpoint) if wired else Native(checkpoint)

    def trace(self, question: Question) -> Trace:
        reference = self._reference
        remedy = "Try another picture or prompt, without control tokens."
        with self._explaining(f"answer for {question.name}", remedy), torch.inference_mode():
            with _Hooks(reference.tower, reference.decoder) as seen:
                ids, inputs = reference.inputs(question)
                output = reference.model(**inputs, use_cache=True, logits_to_keep=1)
            logits, answer = self._continue(output)
            return Trace(
                ids=self._marked(ids),
                views=seen.views,
                positions=seen.positions(),
                states=seen.states,
                features=reference.features,
                rows=seen.prompt[np.equal(ids, reference.image_id)],
                logits=logits,
                answer=answer,
                file_ids=self._file_ids(ids),
            )

    def _continue(self, output: Any) -> tuple[Floats, list[int]]:
        """The greedy answer. `generate` would apply the checkpoint's sampling settings."""
        model = self._reference.model
        ends = np.ravel(model.generation_config.eos_token_id).tolist()
        logits, answer = [], []
        while True:
            logits.append(output.logits[0, -1].numpy())
            answer.append(int(logits[-1].argmax()))
            if answer[-1] in ends or len(answer) == ANSWER_TOKENS:
                return np.stack(logits), answer
            # As an embedding, so that an answer which names the image token asks for no picture.
            row = model.get_input_embeddings()(torch.tensor([answer[-1:]]))
            output = model(inputs_embeds=row, cache=output.cache, use_cache=True)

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
            raise ModelError(f"{self._folder}: transformers cannot {action} ({reason}). {remedy}") from error


class _Hooks(ExitStack):
    """While it is open, notes what passes through the tower and into the decoder."""

    views: list[Floats]
    prompt: Floats  # a sketch of the decoder's input

    def __init__(self, tower: Any, decoder: Any) -> None:
        super().__init__()
        self._embeddings, self._patch = tower.embeddings, tower.config.patch_size
        self.states: list[Floats] = []
        blocks = tower.encoder.layers
        self.enter_context(tower.embeddings.register_forward_pre_hook(self._see_pixels, with_kwargs=True))
        self.enter_context(blocks[0].register_forward_pre_hook(lambda _, inputs: self._see_state(inputs[0])))
        for block in blocks:
            self.enter_context(block.register_forward_hook(lambda _, inputs, output: self._see_state(output)))
        self.enter_context(decoder.register_forward_pre_hook(self._see_prompt, with_kwargs=True))

    def positions(self) -> Floats:
        """What the embedding layer gives when the patches add nothing. A class token's row includes its vector."""
        inputs, named = self._call
        with self._embeddings.patch_embedding.register_forward_hook(lambda _, inputs, output: torch.zeros_like(output)):
            return self._sketch(self._embeddings(*inputs, **named))

    def _see_pixels(self, _: Any, inputs: Any, named: dict[str, Any]) -> None:
        self._call = inputs, named
        values, patch = [*inputs, *named.values()], self._patch
        if values[0].ndim == 4:  # [views, 3, height, width]
            height, width = (side // patch * patch for side in values[0].shape[2:])
            self.views = list(values[0][:, :, :height, :width].permute(0, 2, 3, 1).numpy())
            self._lengths = [None] * len(self.views)
            return
        # NaFlex: [views, patches and padding, (y, x, channel)], with each view's grid.
        self.views, self._lengths = [], []
        for patches, (rows, columns) in zip(values[0].numpy(), values[1].tolist(), strict=True):
            cells = patches[: rows * columns].reshape(rows, columns, patch, patch, 3)
            self.views.append(cells.swapaxes(1, 2).reshape(rows * patch, columns * patch, 3))
            self._lengths.append(rows * columns)

    def _see_state(self, state: torch.Tensor) -> None:
        self.states.append(self._sketch(state))

    def _see_prompt(self, _: Any, inputs: Any, named: dict[str, Any]) -> None:
        self.prompt = sketch(named["inputs_embeds"][0].numpy())

    def _sketch(self, batch: torch.Tensor) -> Floats:
        return np.concatenate([sketch(view[:rows]) for view, rows in zip(batch.numpy(), self._lengths, strict=True)])
