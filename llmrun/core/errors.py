"""llmrun's exception types."""


class Error(Exception):
    """Invalid input or a failed check. The message names the cause in a line or two."""


class ContextLengthError(Error):
    """A prompt has more tokens than the context holds."""


class GrammarError(Error):
    """A request's schema, grammar or tools cannot be enforced, before or during generation."""


class OutOfMemoryError(Error):
    """An allocation failed on the host or on a device."""
