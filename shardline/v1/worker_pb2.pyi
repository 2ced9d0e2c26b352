from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerMessage(_message.Message):
    __slots__ = ("hello", "load_progress", "loaded", "ready", "result", "heartbeat", "failure")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LOAD_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    load_progress: LoadProgress
    loaded: Loaded
    ready: Ready
    result: StepResult
    heartbeat: Heartbeat
    failure: Failure
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., load_progress: _Optional[_Union[LoadProgress, _Mapping]] = ..., loaded: _Optional[_Union[Loaded, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., result: _Optional[_Union[StepResult, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class CoordinatorMessage(_message.Message):
    __slots__ = ("setup", "allocate", "step")
    SETUP_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    setup: Setup
    allocate: Allocate
    step: Step
    def __init__(self, setup: _Optional[_Union[Setup, _Mapping]] = ..., allocate: _Optional[_Union[Allocate, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("rank", "join_token", "rendezvous")
    RANK_FIELD_NUMBER: _ClassVar[int]
    JOIN_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    join_token: str
    rendezvous: str
    def __init__(self, rank: _Optional[int] = ..., join_token: _Optional[str] = ..., rendezvous: _Optional[str] = ...) -> None: ...

class Setup(_message.Message):
    __slots__ = ("settings_json", "model_folder", "rendezvous")
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    MODEL_FOLDER_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    settings_json: str
    model_folder: str
    rendezvous: str
    def __init__(self, settings_json: _Optional[str] = ..., model_folder: _Optional[str] = ..., rendezvous: _Optional[str] = ...) -> None: ...

class LoadProgress(_message.Message):
    __slots__ = ("loaded_bytes", "total_bytes")
    LOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    loaded_bytes: int
    total_bytes: int
    def __init__(self, loaded_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class Loaded(_message.Message):
    __slots__ = ("capacity_blocks", "block_bytes", "weight_bytes", "device", "device_name", "dtype", "max_step_tokens")
    CAPACITY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    capacity_blocks: int
    block_bytes: int
    weight_bytes: int
    device: str
    device_name: str
    dtype: str
    max_step_tokens: int
    def __init__(self, capacity_blocks: _Optional[int] = ..., block_bytes: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., dtype: _Optional[str] = ..., max_step_tokens: _Optional[int] = ...) -> None: ...

class Allocate(_message.Message):
    __slots__ = ("num_blocks",)
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    def __init__(self, num_blocks: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("summary",)
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    summary: str
    def __init__(self, summary: _Optional[str] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("id", "new_rows", "new_blocks", "rows", "token_counts", "repeat")
    ID_FIELD_NUMBER: _ClassVar[int]
    NEW_ROWS_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    id: int
    new_rows: _containers.RepeatedCompositeFieldContainer[NewRow]
    new_blocks: bytes
    rows: bytes
    token_counts: bytes
    repeat: int
    def __init__(self, id: _Optional[int] = ..., new_rows: _Optional[_Iterable[_Union[NewRow, _Mapping]]] = ..., new_blocks: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., token_counts: _Optional[bytes] = ..., repeat: _Optional[int] = ...) -> None: ...

class NewRow(_message.Message):
    __slots__ = ("row", "tokens", "prompt_length", "computed", "min_length", "max_length", "stop_token_ids", "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    ROW_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    row: int
    tokens: bytes
    prompt_length: int
    computed: int
    min_length: int
    max_length: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    def __init__(self, row: _Optional[int] = ..., tokens: _Optional[bytes] = ..., prompt_length: _Optional[int] = ..., computed: _Optional[int] = ..., min_length: _Optional[int] = ..., max_length: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("step_id", "tokens", "logprob_ids", "logprobs", "busy_seconds", "experts_chosen", "expert_routings")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_CHOSEN_FIELD_NUMBER: _ClassVar[int]
    EXPERT_ROUTINGS_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    tokens: bytes
    logprob_ids: bytes
    logprobs: bytes
    busy_seconds: float
    experts_chosen: int
    expert_routings: int
    def __init__(self, step_id: _Optional[int] = ..., tokens: _Optional[bytes] = ..., logprob_ids: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., busy_seconds: _Optional[float] = ..., experts_chosen: _Optional[int] = ..., expert_routings: _Optional[int] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("finished_step_id",)
    FINISHED_STEP_ID_FIELD_NUMBER: _ClassVar[int]
    finished_step_id: int
    def __init__(self, finished_step_id: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("message", "traceback", "secondary")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    message: str
    traceback: str
    secondary: bool
    def __init__(self, message: _Optional[str] = ..., traceback: _Optional[str] = ..., secondary: _Optional[bool] = ...) -> None: ...
