"""Errors whose message is all that a user needs: the cause and the fix, with no traceback."""


class ShardlineError(Exception):
    """Base of every error that Shardline raises on purpose."""

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without `__init__`, whose arguments differ between subclasses."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class ConfigError(ShardlineError):
    """A flag, a checkpoint or the machine rules out serving."""


class InvalidRequestError(ShardlineError):
    """A request that can never succeed as written. `field` names the culprit, if there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """A prompt and its reply cannot fit the context."""

    def __init__(self, context: int, detail: str, field: str) -> None:
        # LiteLLM looks for OpenAI's first sentence, and LangChain for "prompt is too long".
        message = f"This model's maximum context length is {context} tokens. The prompt is too long: {detail}"
        super().__init__(message, field)


class AuthenticationError(ShardlineError):
    """The server needs an API key, and got none or a wrong one."""


class PermissionDeniedError(AuthenticationError):
    """The API key is right, but its role does not allow the call."""


class QueueFullError(ShardlineError):
    """The server's queue is full; the same request may succeed later."""


class RateLimitError(QueueFullError):
    """The key's tenant is at one of its limits. Try again in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnavailableError(ShardlineError):
    """The server cannot generate: it is unreachable, starting or stopping, or has no workers left."""


class GenerationError(ShardlineError):
    """One request failed inside the server, which is otherwise healthy."""


class DeadlineExceededError(ShardlineError, TimeoutError):
    """A call outlasted its timeout. The server has aborted the request."""
