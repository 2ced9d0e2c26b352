"""The routes of vLLM that we lack, so that a client is told so and does not go looking for a typo."""

from shardline.errors import InvalidRequestError

# What each group is, what to do instead, and its paths. A path covers those below it.
MISSING_ROUTES = (
    ("other kinds of pooling", "Use /v1/embeddings or /v1/score.", ("/v2/embed", "/pooling", "/classify")),
    ("generative scoring", "To score a text, use 'echo' and 'logprobs' on /v1/completions.", ("/generative_scoring",)),
    ("audio", "Send text instead.", ("/v1/audio", "/v1/realtime")),
    ("stored conversations", "Use 'previous_response_id' on /v1/responses.", ("/v1/conversations",)),
    ("SageMaker's routes", "Use /v1/chat/completions and /health.", ("/invocations", "/ping")),
    (
        "batches over HTTP",
        "Send the requests at once, or use `shardline batch`.",
        ("/v1/chat/completions/batch", "/v1/batches", "/v1/messages/batches", "/v1/files"),
    ),
    (
        "rendering apart from generating",
        "Use /tokenize, and send its token ids to /v1/completions.",
        ("/v1/chat/completions/render", "/v1/completions/render", "/inference"),
    ),
    (
        "vLLM's routes for information",
        "See /status, /version, /v1/models and /openapi.json.",
        ("/load", "/server_info", "/tokenizer_info", "/docs"),
    ),
    ("vLLM's profiler", "Use /profile.", ("/start_profile", "/stop_profile")),
    ("sleeping and pausing", "Stop the server instead.", ("/sleep", "/wake_up", "/is_sleeping", "/pause", "/resume")),
    ("resetting the cache", "Send a new 'cache_salt' instead.", ("/reset_prefix_cache",)),
    ("changing a running model", "Restart the server instead.", ("/update_weights", "/collective_rpc")),
)


class MissingRouteError(InvalidRequestError):
    """The request is for one of MISSING_ROUTES."""


def explain_missing(path: str) -> str | None:
    for what, instead, routes in MISSING_ROUTES:
        for route in routes:
            if f"{path}/".startswith(f"{route}/"):
                return f"{route} is not supported: Shardline does not offer {what}. {instead}"
    return None
