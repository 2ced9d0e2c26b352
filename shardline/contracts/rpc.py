"""What the public gRPC service and the SDK agree on besides the messages of inference.proto."""

from grpc import StatusCode

from shardline import errors

MAX_REQUEST_BYTES = 16 * 2**20  # HTTP bodies have the same limit.
FIELD_TRAILER = "shardline-field"
RETRY_AFTER_TRAILER = "retry-after"  # Whole seconds, as in HTTP.
REQUEST_ID_HEADER = "x-request-id"
REQUEST_ID = r"[A-Za-z0-9_.:/+=@-]{1,128}"  # The server replaces an id that does not match.

STATUS_OF_ERROR: dict[type[errors.ShardlineError], StatusCode] = {
    errors.InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    errors.PermissionDeniedError: StatusCode.PERMISSION_DENIED,  # Before its base.
    errors.AuthenticationError: StatusCode.UNAUTHENTICATED,
    errors.QueueFullError: StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    errors.GenerationError: StatusCode.INTERNAL,
    errors.DeadlineExceededError: StatusCode.DEADLINE_EXCEEDED,
}
