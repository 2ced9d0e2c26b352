"""What the public gRPC service and the SDK agree on besides the messages of inference.proto."""

from grpc import StatusCode

from shardline import errors

MAX_REQUEST_BYTES = 16 * 2**20  # HTTP bodies have the same limit.
FIELD_TRAILER = "shardline-field"

STATUS_OF_ERROR: dict[type[errors.ShardlineError], StatusCode] = {
    errors.InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    errors.QueueFullError: StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    errors.GenerationError: StatusCode.INTERNAL,
    errors.DeadlineExceededError: StatusCode.DEADLINE_EXCEEDED,
}
