"""The limits on a request, over HTTP and gRPC alike. docs/api.md states them."""

# The body, whose size is at most rpc_contract.MAX_REQUEST_BYTES once it is decompressed. Each value becomes an object,
# which takes many times the memory of its text.
MAX_LISTED_INTEGERS = 2**21
MAX_OTHER_VALUES = 2**18
MAX_DEPTH = 64  # Of JSON whose shape is the client's own.

# Fields. shardline/contracts/sampling.py has the two limits that size tables on the GPU.
MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
MAX_TOOL_CALLS = 1024  # In one message.
MAX_ARGUMENT_MARKS = 2**19  # Commas and opening brackets in the arguments of all calls, which bound their values.
MAX_TOOL_GRAMMAR_LENGTH = 100_000  # Of all custom tools together.
MAX_NAMESPACE_LENGTH = 256  # It is copied into the name of each of its tools.
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 1024
MAX_CACHE_SALT_LENGTH = 1024
MAX_FORMAT_CHOICES = 10_000
MAX_PRIORITY = 2**63 - 1
MAX_N = 128
MAX_POOLED_INPUTS = 2048  # Texts to embed, or documents to score.

# Images.
MAX_IMAGE_FILE_BYTES = 32 * 2**20  # Of one that is fetched or read from a folder.
MAX_IMAGE_PIXELS = 2**26
MAX_IMAGE_SIDE = 2**16  # Resizing takes memory for each pixel of a side: a 3 kB file of one row took a gigabyte.
MAX_PIXEL_BYTES = 2**30  # Of a request's images together, once resized.
IMAGE_FETCH_SECONDS = 10

# Sums over a request's choices.
MAX_CHOICES = 1024  # Prompts times n.
MAX_PROMPT_TOKENS = 2**23
MAX_LOGPROBS = 2**22  # Held at once, alternatives included: for the prompts, and again for the replies.
MAX_ECHO_LENGTH = 2**24  # The characters of prompts that a reply repeats, or that /detokenize spells.

# A client that stalls must not keep its place.
BODY_SECONDS = 60
WRITE_SECONDS = 60
KEEP_ALIVE_SECONDS = 5.0  # Proxies and clients drop a stream that is silent while a long call is held.
