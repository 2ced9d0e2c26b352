"""What the engine needs to know about a request besides its prompt, with every default resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# These size tables on the GPU.
MAX_STOP_TOKENS = 64
MAX_TOP_LOGPROBS = 20
MAX_BAD_WORDS = 512  # Spellings of several tokens. A word has up to two.
MAX_BAD_WORD_TOKENS = 16

LAST_RESORT = -1e20  # The logit of a stop token before min_tokens: drawn only if a grammar allows nothing else.
BANNED = -1e25  # Of a token that the request rules out. Under any penalty, it stays finite and below LAST_RESORT.

# What a result holds in place of a token id.
NO_TOKEN = -1  # The row drew nothing: it is inside its prompt, finished, or padding.
NOT_FINITE = -2  # The row's logits held NaN or infinity; the row is now frozen.
REJECTED = -3  # The draw would have followed a draft that was not kept.


@dataclass(frozen=True, slots=True)
class GrammarUse:
    """Who shares a request's compiled grammar, and what it costs."""

    group: int = 0  # The choices of one request have the same number, which no other request has. 0 is no group.
    choices: int = 1
    seconds: float = 0.0  # The CPU time and memory that compiling it took in the check.
    size_bytes: int = 0

    @property
    def step_max_items(self) -> int:
        """llguidance's limit on one mask, whose time can grow with its square. Choices fill their masks in turn."""
        return max(4_000, int(50_000 / self.choices**0.5))


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that has been checked against the model."""

    name: str
    source: str  # A folder, or a Hub name.
    commit: str  # Empty for a folder.
    digest: bytes  # Of its files.


@dataclass(frozen=True, slots=True)
class Sampling:
    """Already validated: token ids are in the vocabulary, and prompt + max_tokens fits the context."""

    max_tokens: int  # At least 1.
    seed: int  # 0 <= seed < 2**64.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: bytes = b""  # int32, packed since there may be many. Empty allows all.
    bad_words: Sequence[Sequence[int]] = ()  # The output never holds one of these runs of token ids.
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # Holds the model's EOS ids unless they are ignored.
    logprobs: int | None = None  # How many alternatives go with each token's logprob; None for no logprobs.
    prompt_logprobs: int | None = None  # The same for the prompt's tokens after its first.
    grammar: str | None = None  # An llguidance grammar that the whole output must follow, reasoning included.
    grammar_use: GrammarUse = GrammarUse()
    adapter: Adapter | None = None
    priority: int = 0  # Lower goes first.
    resumed_tokens: Sequence[int] = ()  # The start of the reply, which another server drew. Fewer than max_tokens.
    second_segment: int = 0  # For a cross-encoder: where the prompt's tokens of type 1 start, if anywhere.
