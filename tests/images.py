"""Small random models that take images, with processors that transformers can run on the same chats."""

import base64
import copy
import io
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.checkpoints import GEMMA4_MOE, randomise, tiny_shape

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = [
    *("<pad>", "<turn>", "<eos>", "<image>", "<boi>", "<eoi>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>"),
    *("<|vision_end|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES),
]
_ID = {token: index for index, token in enumerate(_SPECIAL)}
IMAGE_IDS = [3, 6, 7]  # transformers cannot take them in a reply.
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_WIDTHS = {"hidden_size": 48, "intermediate_size": 40, "initializer_range": 0.1}
_SIGLIP = _WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN = _WIDTHS | {"depth": 3, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25, "out_hidden_size": 96}
_HALVES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}


def _qwen(family, text_family, sections, **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    rope |= {"partial_rotary_factor": 0.25} if "3_5" in family else {}
    vision = _QWEN | ({} if "3_5" in family else {"deepstack_visual_indexes": [0, 1]})
    ids = {"image_token_id": 6, "video_token_id": 7, "vision_start_token_id": 8, "vision_end_token_id": 9}
    return {"text_config": tiny_shape(text_family) | {"rope_parameters": rope} | text, "vision_config": vision, **ids}


_CONFIGS = {
    "idefics3": {
        "text_config": tiny_shape("llama") | {"model_type": "llama", "pad_token_id": 0},
        "vision_config": _SIGLIP | {"image_size": 26},  # As in SmolVLM-2B, the patches leave a margin.
        "image_token_id": 3,
        "pad_token_id": 0,
    },
    "qwen3_vl": _qwen("qwen3_vl", "qwen3", [12, 10, 10]),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_moe", [12, 10, 10]),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5_text", [3, 3, 2]),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_moe_text", [3, 3, 2]),
    "gemma3": {
        "text_config": tiny_shape("gemma3_text"),
        "vision_config": _SIGLIP | {"image_size": 32, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": 3,
        "boi_token_index": 4,
        "eoi_token_index": 5,
    },
    "gemma4": {
        "text_config": tiny_shape("gemma4_text") | GEMMA4_MOE | {"use_bidirectional_attention": "vision"},
        "vision_config": _SIGLIP
        | {"num_key_value_heads": 2, "head_dim": 12, "position_embedding_size": 256, "standardize": True},
        "image_token_id": 3,
        "boi_token_id": 4,
        "eoi_token_id": 5,
    },
}
FAMILIES = list(_CONFIGS)


def processor_of(family: str):
    """Its tokenizer knows only bytes, and a pair of newlines: a family's own text may join the chat's."""
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary | {"ĊĊ": len(vocabulary)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"} if "gemma" in family else {}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", extra_special_tokens=named
    )

    def template(placeholder):
        return {"tokenizer": tokenizer, "chat_template": _TEMPLATE.replace("IMAGE", placeholder)}

    if family == "idefics3":
        sizes = {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 26}}
        images = transformers.Idefics3ImageProcessorPil(**sizes, **_HALVES)
        return transformers.Idefics3Processor(images, image_seq_len=9, **template("<image>"))
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, **_HALVES)
        return transformers.Gemma3Processor(images, image_seq_length=16, **template("<boi>"))
    if family == "gemma4":
        others = {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()}
        others |= {"video_processor": transformers.Gemma4VideoProcessor()}
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
        tokenizer.audio_token = tokenizer.boa_token = tokenizer.eoa_token = "<|video_pad|>"
        tokenizer.audio_token_id = _ID["<|video_pad|>"]
        return transformers.Gemma4Processor(image_processor=images, **others, **template("<image>"))
    sizes = {"shortest_edge": 16 * 16, "longest_edge": 64 * 48}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessorPil(patch_size=4, size=sizes, **_HALVES),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        **template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def save_image_model(folder: Path, family: str, vision: dict | None = None, **text):
    """Returns the model and its processor. `vision` and `text` override the tiny shapes."""
    config = copy.deepcopy(_CONFIGS[family])
    config["text_config"] |= text
    config["vision_config"] |= vision or {}
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = randomise(AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config)))
        for name, tensor in model.state_dict().items():  # These start as zeros or ones.
            if name.endswith(("mm_input_projection_weight", "position_embedding_table")):
                tensor.normal_(0, 0.3)
        model.float().eval().save_pretrained(folder)
    (processor := processor_of(family)).save_pretrained(folder)
    return model, processor


def picture(width: int, height: int, seed: int = 0, mode: str = "RGB") -> Image.Image:
    """Coarse noise, which resizing does not turn grey."""
    noise = np.random.default_rng(seed).integers(256, size=(6, 7, 4), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.NEAREST).convert(mode)


def file_of(image: Image.Image, format: str = "PNG", **options) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image: Image.Image | bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()}"


def chat(*parts) -> list[dict]:
    """A user's message in OpenAI's shape, from texts, pictures, files' bytes and parts."""

    def part(given):
        if isinstance(given, Image.Image | bytes):
            return {"type": "image_url", "image_url": {"url": data_url(given)}}
        return {"type": "text", "text": given} if isinstance(given, str) else given

    return [{"role": "user", "content": list(map(part, parts))}]


def reference_inputs(processor, *parts) -> dict:
    """What transformers feeds the model for `chat(*parts)`."""
    content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [each for each in parts if not isinstance(each, str)]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def reference_logprobs(model, inputs: dict, output: list[int]) -> torch.Tensor:
    """[output, vocab]: the distribution from which each output token was drawn."""
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    for name in inputs.keys() & {"input_ids", "mm_token_type_ids", "token_type_ids"}:
        more = torch.tensor([output[:-1]], dtype=torch.long) * (name == "input_ids")
        inputs[name] = torch.cat([inputs[name], more], 1)
    with torch.no_grad():
        return model(**inputs).logits[0, -len(output) :].log_softmax(-1)
