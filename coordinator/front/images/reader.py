"""A served model's images: reading one, and writing those of a chat into its prompt."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from shardline.config.settings import Settings
from shardline.coordinator.engine.interface import Image
from shardline.coordinator.front import limits
from shardline.coordinator.front.chat_prompt import ImageSource, Picture
from shardline.coordinator.front.images.frames import cut_frames, decode
from shardline.coordinator.front.images.sources import BadImage, read_file
from shardline.coordinator.front.text.control_tokens import ChatText
from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ConfigError, ContextLengthError, InvalidRequestError
from shardline.models.spec import ModelSpec


class ImageReader:
    """Its methods may be slow, and may be called from any thread."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, template: ChatTemplate, settings: Settings) -> None:
        """Raises LookupError with a token id that the tower needs and the tokenizer lacks."""
        assert spec.tower is not None
        self._tower, self._has_mrope, self._controls = spec.tower, spec.mrope is not None, template.controls
        self._most_images = settings.image_limit
        self._domains = [domain.lower() for domain in settings.allowed_media_domains]
        self._folder = None
        if settings.allowed_local_media_path:
            self._folder = Path(settings.allowed_local_media_path).resolve()
            if not self._folder.is_dir():
                raise ConfigError(f"--allowed-local-media-path is {self._folder}, which is not a folder.")
        spelled = {token_id: token for token, token_id in tokenizer.control_tokens.items()}
        needed = (self._tower.placeholder_id, *self._tower.tiling(1, 1).text)
        self._tokens = {token_id: spelled[token_id] for token_id in needed if isinstance(token_id, int)}
        self.placeholder = self._tokens[self._tower.placeholder_id]

    def check_count(self, images: int) -> None:
        if images > self._most_images:
            message = f"'messages' has {images} images; the limit is {self._most_images}."
            raise InvalidRequestError(f"{message} Send fewer, or raise --limit-mm-per-prompt.", "messages")

    def fetch(self, index: int, source: ImageSource) -> tuple[bytes, bytes]:
        """The file, and its digest."""
        try:
            content = read_file(source.url, self._domains, self._folder)
        except BadImage as error:
            raise _explain(index, error) from None
        return content, sha256(content).digest()

    def decode(self, index: int, content: bytes, digest: bytes) -> Picture:
        try:
            tiling, frames = cut_frames(decode(content), self._tower)
        except BadImage as error:
            raise _explain(index, error) from None
        rows, columns = self._tower.grid(tiling.frame)
        positions = max(rows, columns) if self._has_mrope else rows * columns
        shape = (rows * columns, columns, positions, self._tower.bidirectional, *tiling.frame)
        images = (Image(0, *shape, digest + place.to_bytes(4), pixels) for place, pixels in enumerate(frames))
        text = "".join(piece if isinstance(piece, str) else self._tokens[piece] for piece in tiling.text)
        return Picture(self._controls.mark(text), tuple(images))

    def read_all(self, sources: Sequence[ImageSource], context: int) -> list[Picture]:
        """Without their pixels, for counting tokens."""
        self.check_count(len(sources))
        pictures: list[Picture] = []
        for index, source in enumerate(sources):
            pictures.append(self.decode(index, *self.fetch(index, source)).without_pixels())
            check_total(pictures, context)
        return pictures

    def expand(self, chat: ChatText, pictures: Sequence[Picture]) -> ChatText:
        """Each frame is still one token, which spares the tokenizer thousands."""
        return chat.replacing(self.placeholder, [pictures[index].text for index in chat.images])

    def place(
        self, token_ids: list[int], chat: ChatText, pictures: Sequence[Picture]
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Repeat each frame's token. `token_ids` are those of the expanded `chat`."""
        token_id, frames = self._tower.token_id, [frame for index in chat.images for frame in pictures[index].frames]
        if token_ids.count(token_id) != len(frames) or token_ids[-1] == token_id:
            message = "The chat template writes an image token where 'messages' has no image, or ends with one."
            raise InvalidRequestError(f"{message} Serve the model with its own template.", "messages")
        expanded, images, done = list[int](), [], 0
        for frame in frames:
            expanded += token_ids[done : (at := token_ids.index(token_id, done))]
            images.append(replace(frame, start=len(expanded)))
            expanded += [token_id] * frame.tokens
            done = at + 1
        return expanded + token_ids[done:], tuple(images)


def check_total(pictures: Sequence[Picture], context: int) -> None:
    """Of a request's images so far: a small file may hold many pixels."""
    frames = [frame for picture in pictures for frame in picture.frames]
    fix = "Send fewer or smaller ones, or lower their size with --mm-processor-kwargs."
    if (tokens := sum(frame.tokens for frame in frames)) >= context:
        raise ContextLengthError(context, f"its images alone have at least {tokens} tokens. {fix}", "messages")
    if sum(3 * frame.height * frame.width for frame in frames) > limits.MAX_PIXEL_BYTES:
        message = f"The images in 'messages' take over {limits.MAX_PIXEL_BYTES} bytes once resized. {fix}"
        raise InvalidRequestError(message, "messages")


def _explain(index: int, error: BadImage) -> InvalidRequestError:
    return InvalidRequestError(f"Image {index + 1} in 'messages' {error}", "messages")
