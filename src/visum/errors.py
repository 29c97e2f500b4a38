"""Every error that visum raises on purpose. A message names the input, the cause and the remedy."""


class Error(Exception):
    """Base class of visum's errors."""


class ModelError(Error):
    """A model cannot be found, read or run."""


class ImageError(Error):
    """A picture or document cannot be read."""


class RequestError(Error):
    """A prompt or an option cannot be honoured."""


class ContextError(RequestError):
    """The prompt does not fit the context."""

    def __init__(self, prompt_tokens: int, context: int, exact: bool = True) -> None:
        super().__init__(prompt_tokens, context)
        self.exact = exact  # if not, counting stopped at `prompt_tokens`
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __str__(self) -> str:
        return (
            f"the prompt needs {'' if self.exact else 'at least '}{self.prompt_tokens} tokens and the context holds "
            f"{self.context}, answer included. "
            "Use fewer images, less text, a lower --image-max-tokens, or a larger context (-c)."
        )


class BackendError(Error):
    """A back end is missing, or failed while running."""
