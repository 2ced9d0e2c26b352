from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResponseQuery(_message.Message):
    __slots__ = ("id", "tenant", "key_digests", "delete")
    ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    KEY_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    id: str
    tenant: str
    key_digests: _containers.RepeatedScalarFieldContainer[bytes]
    delete: bool
    def __init__(self, id: _Optional[str] = ..., tenant: _Optional[str] = ..., key_digests: _Optional[_Iterable[bytes]] = ..., delete: _Optional[bool] = ...) -> None: ...

class FoundResponse(_message.Message):
    __slots__ = ("body", "conversation", "expired")
    BODY_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    conversation: bytes
    expired: bool
    def __init__(self, body: _Optional[bytes] = ..., conversation: _Optional[bytes] = ..., expired: _Optional[bool] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("hello", "load_progress", "loaded", "ready", "result", "heartbeat", "failure", "prepared", "leave", "trace", "compiled", "pong", "adapter_loaded", "transferred")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LOAD_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    COMPILED_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LOADED_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    load_progress: LoadProgress
    loaded: Loaded
    ready: Ready
    result: StepResult
    heartbeat: Heartbeat
    failure: Failure
    prepared: Prepared
    leave: Leave
    trace: Trace
    compiled: Compiled
    pong: Pong
    adapter_loaded: AdapterLoaded
    transferred: Transferred
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., load_progress: _Optional[_Union[LoadProgress, _Mapping]] = ..., loaded: _Optional[_Union[Loaded, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., result: _Optional[_Union[StepResult, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., prepared: _Optional[_Union[Prepared, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., compiled: _Optional[_Union[Compiled, _Mapping]] = ..., pong: _Optional[_Union[Pong, _Mapping]] = ..., adapter_loaded: _Optional[_Union[AdapterLoaded, _Mapping]] = ..., transferred: _Optional[_Union[Transferred, _Mapping]] = ...) -> None: ...

class CoordinatorMessage(_message.Message):
    __slots__ = ("setup", "allocate", "step", "welcome", "model", "resume", "dismiss", "profile", "peer", "compile", "ping", "load_adapter", "transfer")
    SETUP_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    DISMISS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    LOAD_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    setup: Setup
    allocate: Allocate
    step: Step
    welcome: Welcome
    model: Model
    resume: Resume
    dismiss: Dismiss
    profile: Profile
    peer: Peer
    compile: Compile
    ping: Ping
    load_adapter: LoadAdapter
    transfer: Transfer
    def __init__(self, setup: _Optional[_Union[Setup, _Mapping]] = ..., allocate: _Optional[_Union[Allocate, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., dismiss: _Optional[_Union[Dismiss, _Mapping]] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., peer: _Optional[_Union[Peer, _Mapping]] = ..., compile: _Optional[_Union[Compile, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., load_adapter: _Optional[_Union[LoadAdapter, _Mapping]] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("name", "supervisor", "slot", "slots", "pid", "label", "holding")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUPERVISOR_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    HOLDING_FIELD_NUMBER: _ClassVar[int]
    name: str
    supervisor: str
    slot: int
    slots: int
    pid: int
    label: str
    holding: Holding
    def __init__(self, name: _Optional[str] = ..., supervisor: _Optional[str] = ..., slot: _Optional[int] = ..., slots: _Optional[int] = ..., pid: _Optional[int] = ..., label: _Optional[str] = ..., holding: _Optional[_Union[Holding, _Mapping]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("model", "prepared", "setup", "loaded", "allocate", "ready")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    model: Model
    prepared: Prepared
    setup: Setup
    loaded: Loaded
    allocate: Allocate
    ready: Ready
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., prepared: _Optional[_Union[Prepared, _Mapping]] = ..., setup: _Optional[_Union[Setup, _Mapping]] = ..., loaded: _Optional[_Union[Loaded, _Mapping]] = ..., allocate: _Optional[_Union[Allocate, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("timeout_seconds",)
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    timeout_seconds: float
    def __init__(self, timeout_seconds: _Optional[float] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("model", "commit", "settings_json")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    model: str
    commit: str
    settings_json: str
    def __init__(self, model: _Optional[str] = ..., commit: _Optional[str] = ..., settings_json: _Optional[str] = ...) -> None: ...

class Prepared(_message.Message):
    __slots__ = ("config_digest", "weights_digest", "rendezvous", "host", "kind", "files_stamp", "draft_digest")
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FILES_STAMP_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    config_digest: str
    weights_digest: str
    rendezvous: str
    host: str
    kind: str
    files_stamp: str
    draft_digest: str
    def __init__(self, config_digest: _Optional[str] = ..., weights_digest: _Optional[str] = ..., rendezvous: _Optional[str] = ..., host: _Optional[str] = ..., kind: _Optional[str] = ..., files_stamp: _Optional[str] = ..., draft_digest: _Optional[str] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Pong(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Peer(_message.Message):
    __slots__ = ("name", "address")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Setup(_message.Message):
    __slots__ = ("gang_id", "rank", "rendezvous", "host_ranks")
    GANG_ID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    HOST_RANKS_FIELD_NUMBER: _ClassVar[int]
    gang_id: str
    rank: int
    rendezvous: str
    host_ranks: int
    def __init__(self, gang_id: _Optional[str] = ..., rank: _Optional[int] = ..., rendezvous: _Optional[str] = ..., host_ranks: _Optional[int] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Dismiss(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Leave(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Profile(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("content", "error")
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    error: str
    def __init__(self, content: _Optional[bytes] = ..., error: _Optional[str] = ...) -> None: ...

class LoadProgress(_message.Message):
    __slots__ = ("loaded_bytes", "total_bytes")
    LOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    loaded_bytes: int
    total_bytes: int
    def __init__(self, loaded_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class Loaded(_message.Message):
    __slots__ = ("capacity_blocks", "block_bytes", "weight_bytes", "device", "device_name", "dtype", "max_step_tokens", "windows", "state_blocks", "adapter_slots", "host_adapters", "most_host_bytes", "default_host_bytes")
    CAPACITY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    HOST_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MOST_HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    capacity_blocks: int
    block_bytes: int
    weight_bytes: int
    device: str
    device_name: str
    dtype: str
    max_step_tokens: int
    windows: _containers.RepeatedScalarFieldContainer[int]
    state_blocks: int
    adapter_slots: int
    host_adapters: int
    most_host_bytes: int
    default_host_bytes: int
    def __init__(self, capacity_blocks: _Optional[int] = ..., block_bytes: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., dtype: _Optional[str] = ..., max_step_tokens: _Optional[int] = ..., windows: _Optional[_Iterable[int]] = ..., state_blocks: _Optional[int] = ..., adapter_slots: _Optional[int] = ..., host_adapters: _Optional[int] = ..., most_host_bytes: _Optional[int] = ..., default_host_bytes: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("id", "new_rows", "new_blocks", "rows", "token_counts", "repeat", "speculate", "scorings", "copies", "snapshots", "awaited_step_id", "images", "replies")
    ID_FIELD_NUMBER: _ClassVar[int]
    NEW_ROWS_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    SPECULATE_FIELD_NUMBER: _ClassVar[int]
    SCORINGS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    AWAITED_STEP_ID_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    id: int
    new_rows: _containers.RepeatedCompositeFieldContainer[NewRow]
    new_blocks: bytes
    rows: bytes
    token_counts: bytes
    repeat: int
    speculate: bool
    scorings: _containers.RepeatedCompositeFieldContainer[Scoring]
    copies: bytes
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    awaited_step_id: int
    images: Images
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    def __init__(self, id: _Optional[int] = ..., new_rows: _Optional[_Iterable[_Union[NewRow, _Mapping]]] = ..., new_blocks: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., token_counts: _Optional[bytes] = ..., repeat: _Optional[int] = ..., speculate: _Optional[bool] = ..., scorings: _Optional[_Iterable[_Union[Scoring, _Mapping]]] = ..., copies: _Optional[bytes] = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., awaited_step_id: _Optional[int] = ..., images: _Optional[_Union[Images, _Mapping]] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("scope", "tokens")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    scope: int
    tokens: bytes
    def __init__(self, scope: _Optional[int] = ..., tokens: _Optional[bytes] = ...) -> None: ...

class Images(_message.Message):
    __slots__ = ("kept", "new_images", "runs")
    KEPT_FIELD_NUMBER: _ClassVar[int]
    NEW_IMAGES_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    kept: _containers.RepeatedScalarFieldContainer[int]
    new_images: _containers.RepeatedCompositeFieldContainer[NewImage]
    runs: _containers.RepeatedCompositeFieldContainer[PromptRun]
    def __init__(self, kept: _Optional[_Iterable[int]] = ..., new_images: _Optional[_Iterable[_Union[NewImage, _Mapping]]] = ..., runs: _Optional[_Iterable[_Union[PromptRun, _Mapping]]] = ...) -> None: ...

class NewImage(_message.Message):
    __slots__ = ("id", "height", "width", "pixels")
    ID_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    id: int
    height: int
    width: int
    pixels: bytes
    def __init__(self, id: _Optional[int] = ..., height: _Optional[int] = ..., width: _Optional[int] = ..., pixels: _Optional[bytes] = ...) -> None: ...

class PromptRun(_message.Message):
    __slots__ = ("row", "first", "position", "count", "starts_chunk", "rope_position", "image", "skipped", "columns")
    ROW_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    STARTS_CHUNK_FIELD_NUMBER: _ClassVar[int]
    ROPE_POSITION_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    row: int
    first: int
    position: int
    count: int
    starts_chunk: bool
    rope_position: int
    image: int
    skipped: int
    columns: int
    def __init__(self, row: _Optional[int] = ..., first: _Optional[int] = ..., position: _Optional[int] = ..., count: _Optional[int] = ..., starts_chunk: _Optional[bool] = ..., rope_position: _Optional[int] = ..., image: _Optional[int] = ..., skipped: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("row", "tokens", "blocks")
    ROW_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    row: int
    tokens: int
    blocks: bytes
    def __init__(self, row: _Optional[int] = ..., tokens: _Optional[int] = ..., blocks: _Optional[bytes] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("first", "next_tokens", "alternatives")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    first: int
    next_tokens: bytes
    alternatives: int
    def __init__(self, first: _Optional[int] = ..., next_tokens: _Optional[bytes] = ..., alternatives: _Optional[int] = ...) -> None: ...

class Compile(_message.Message):
    __slots__ = ("slot", "grammar", "vocabulary", "step_max_items", "dropped_slots")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    STEP_MAX_ITEMS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    grammar: str
    vocabulary: Vocabulary
    step_max_items: int
    dropped_slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., grammar: _Optional[str] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ..., step_max_items: _Optional[int] = ..., dropped_slots: _Optional[_Iterable[int]] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("id", "to_host", "blocks", "slots", "after_step", "host_blocks")
    ID_FIELD_NUMBER: _ClassVar[int]
    TO_HOST_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    AFTER_STEP_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    id: int
    to_host: bool
    blocks: bytes
    slots: bytes
    after_step: int
    host_blocks: int
    def __init__(self, id: _Optional[int] = ..., to_host: _Optional[bool] = ..., blocks: _Optional[bytes] = ..., slots: _Optional[bytes] = ..., after_step: _Optional[int] = ..., host_blocks: _Optional[int] = ...) -> None: ...

class Transferred(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("tokenizer_json", "size", "eos_token_ids")
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    size: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokenizer_json: _Optional[str] = ..., size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Compiled(_message.Message):
    __slots__ = ("slot", "error")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    slot: int
    error: str
    def __init__(self, slot: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class LoadAdapter(_message.Message):
    __slots__ = ("source", "commit", "digest", "kept_digests")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    KEPT_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    source: str
    commit: str
    digest: bytes
    kept_digests: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, source: _Optional[str] = ..., commit: _Optional[str] = ..., digest: _Optional[bytes] = ..., kept_digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class AdapterLoaded(_message.Message):
    __slots__ = ("digest", "error")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    error: str
    def __init__(self, digest: _Optional[bytes] = ..., error: _Optional[str] = ...) -> None: ...

class NewRow(_message.Message):
    __slots__ = ("row", "tokens", "prompt_length", "computed", "min_length", "max_length", "stop_token_ids", "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "matcher", "state_blocks", "allowed_token_ids", "bad_words", "second_segment", "adapter_digest", "adapter_slot", "rope_shift", "scope")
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
    MATCHER_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOT_FIELD_NUMBER: _ClassVar[int]
    ROPE_SHIFT_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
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
    matcher: int
    state_blocks: bytes
    allowed_token_ids: bytes
    bad_words: _containers.RepeatedScalarFieldContainer[bytes]
    second_segment: int
    adapter_digest: bytes
    adapter_slot: int
    rope_shift: int
    scope: int
    def __init__(self, row: _Optional[int] = ..., tokens: _Optional[bytes] = ..., prompt_length: _Optional[int] = ..., computed: _Optional[int] = ..., min_length: _Optional[int] = ..., max_length: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., matcher: _Optional[int] = ..., state_blocks: _Optional[bytes] = ..., allowed_token_ids: _Optional[bytes] = ..., bad_words: _Optional[_Iterable[bytes]] = ..., second_segment: _Optional[int] = ..., adapter_digest: _Optional[bytes] = ..., adapter_slot: _Optional[int] = ..., rope_shift: _Optional[int] = ..., scope: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("step_id", "tokens", "logprob_ids", "logprobs", "busy_seconds", "experts_chosen", "expert_routings", "prompt_logprob_ids", "prompt_logprobs", "grammar_failures", "pooled")
    class GrammarFailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_CHOSEN_FIELD_NUMBER: _ClassVar[int]
    EXPERT_ROUTINGS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROB_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FAILURES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    tokens: bytes
    logprob_ids: bytes
    logprobs: bytes
    busy_seconds: float
    experts_chosen: int
    expert_routings: int
    prompt_logprob_ids: bytes
    prompt_logprobs: bytes
    grammar_failures: _containers.ScalarMap[int, str]
    pooled: bytes
    def __init__(self, step_id: _Optional[int] = ..., tokens: _Optional[bytes] = ..., logprob_ids: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., busy_seconds: _Optional[float] = ..., experts_chosen: _Optional[int] = ..., expert_routings: _Optional[int] = ..., prompt_logprob_ids: _Optional[bytes] = ..., prompt_logprobs: _Optional[bytes] = ..., grammar_failures: _Optional[_Mapping[int, str]] = ..., pooled: _Optional[bytes] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("finished_step_id", "busy_seconds", "progress", "host_blocks")
    FINISHED_STEP_ID_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    finished_step_id: int
    busy_seconds: float
    progress: int
    host_blocks: int
    def __init__(self, finished_step_id: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., progress: _Optional[int] = ..., host_blocks: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("message", "traceback", "secondary")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    message: str
    traceback: str
    secondary: bool
    def __init__(self, message: _Optional[str] = ..., traceback: _Optional[str] = ..., secondary: _Optional[bool] = ...) -> None: ...
