"""Chat templates: finding a checkpoint's, and giving it messages in the form that it needs."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import jinja2

from shardline.config.syntax_names import HARMONY
from shardline.coordinator.front.text import harmony, history
from shardline.coordinator.front.text.control_tokens import ChatText, ControlTokens, break_up, mark_all
from shardline.coordinator.front.text.history import INSTRUCTING, Message
from shardline.coordinator.front.text.image_marks import images_in, with_parts
from shardline.coordinator.front.text.reply_options import Effort
from shardline.coordinator.front.text.sandbox import SandboxedTemplate, TemplateRefusal, to_json
from shardline.coordinator.front.text.schemas import load_json
from shardline.coordinator.front.text.syntaxes import STOP_TOKENS, guess_reasoning_syntax
from shardline.coordinator.front.text.tokenizer import read_tokenizer_config
from shardline.errors import ConfigError, InvalidRequestError
from shardline.system.files import read_json_object, read_text

_BUILT_IN = Path(__file__).with_name("templates")  # For models released without one, by their syntax for calls.
_EFFORTS: tuple[str, ...] = get_args(Effort)
_PROBE = "shardline_probe_7f3a"  # Put into a template's input to see where it comes out.
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "shardline_answer"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}},
}


class ChatTemplate:
    for_tools: "ChatTemplate | None" = None  # Some checkpoints have a second template for requests with tools.
    image_token: str | None = None  # What it writes for an image, if the model takes them.

    def __init__(
        self, source: str, origin: str, named_tokens: Mapping[str, str], control_tokens: Collection[str] = ()
    ) -> None:
        """`origin` says in errors where the source came from."""
        fix = "Correct it, or give another with --chat-template."
        if not _has_tags(source):
            raise ConfigError(f"The chat template in {origin} has no Jinja tags. {fix}")
        self.controls = ControlTokens(control_tokens)
        try:
            self._template = SandboxedTemplate(source, self.controls.mark)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template in {origin} is invalid at line {error.lineno}: {error.message} {fix}"
            ) from error
        marked = {name: self.controls.mark(token) for name, token in named_tokens.items()}
        self._defaults = {**marked, "tools": None, "documents": None, "add_generation_prompt": True}
        self.source = source
        self._is_harmony = guess_reasoning_syntax(source) == HARMONY
        self.stop_tokens = [token for token in STOP_TOKENS if token in source]

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
        continue_final_message: bool = False,
    ) -> ChatText:
        """`messages` and `tools` are in OpenAI's shape, with each content a string and no lone surrogate."""
        adapted = self._adapted_chat(messages)
        if (effort := variables.get("reasoning_effort")) in _EFFORTS:
            variables = {**variables, "reasoning_effort": self._nearest_effort(effort)}
        variables = {**variables, "tools": list(tools)} if tools else variables
        if self._assembled_tokens:
            adapted, variables = break_up([adapted, variables], self._assembled_tokens)
        adapted = [self.controls.mark_reply(m) if m["role"] == "assistant" else m for m in adapted]
        render = self._render_unfinished if continue_final_message else self._render
        refusals = []
        for attempt in _ever_plainer(adapted, variables, continue_final_message):
            try:
                text = ChatText.from_marked(mark_all(render(*attempt), self._assembled_tokens))
                if self.image_token and (images := images_in(attempt[0])):
                    text.images = images
                    if text.count_token(self.image_token) != len(images):
                        raise TemplateRefusal(
                            f"The chat template does not write one {self.image_token} for each image."
                        )
                return text
            except TemplateRefusal as refusal:
                refusals.append(str(refusal))
        raise InvalidRequestError(refusals[0], "messages")

    def render_as_given(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> ChatText:
        """For messages that are no chat, such as a reranker's query and document."""
        return ChatText.from_marked(self._render(messages, variables))

    def _render_unfinished(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_PROBE} "}]
        text, found, rest = self._render(messages, {**variables, "add_generation_prompt": False}).rpartition(_PROBE)
        if not found:
            raise InvalidRequestError(
                "The chat template does not print the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()  # The template would have trimmed the message.

    @cached_property
    def prints_tools(self) -> bool:
        text = self._try([_QUESTION], tools=[_PROBE_TOOL])
        return "tools" in self.source if text is None else _PROBE in text

    @cached_property
    def _knows_developer(self) -> bool:
        """OpenAI's newer name for the system role. Some templates name it and still drop its messages."""
        named = self._names("developer")
        return named and _PROBE in (self._try([{"role": "developer", "content": _PROBE}, _QUESTION]) or "")

    @cached_property
    def _prints_later_system(self) -> bool:
        """Others refuse such a message, drop it, or move it to the start."""
        text = self._try([_QUESTION, _ANSWER, {"role": "system", "content": _PROBE}, _QUESTION]) or ""
        return _ANSWER["content"] not in text.partition(_PROBE)[2] and _PROBE in text

    @cached_property
    def _prints_one_call_only(self) -> bool:
        (other,), (probe,) = (self._adapted(_calling({}, name))["tool_calls"] for name in ("f", _PROBE))
        one, two = (self._try([_QUESTION, {**_ANSWER, "tool_calls": calls}]) for calls in ([probe], [other, probe]))
        return _PROBE in (one or "") and _PROBE not in (two or "")

    @cached_property
    def _prints_content_after_calls(self) -> bool:
        text = self._try([_QUESTION, {**self._adapted(_calling({}, _PROBE)), **_ANSWER}]) or ""
        return _ANSWER["content"] in text.partition(_PROBE)[2]

    @cached_property
    def _efforts(self) -> Sequence[str]:
        """The levels that the template accepts, less the unknown ones that it replaces with its default."""
        if self._is_harmony:
            return harmony.EFFORTS
        render = partial(self._try, [_QUESTION], enable_thinking=True, thinking=True)
        texts = {level: render(reasoning_effort=level) for level in _EFFORTS}
        prompts = list(texts.values())
        known = (level for level in _EFFORTS if self._names(level) or prompts.count(texts[level]) == 1)
        return [level for level in known if texts[level] is not None] or _EFFORTS

    def _nearest_effort(self, effort: str) -> str:
        """The higher of two that are as near."""
        return min(reversed(self._efforts), key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))

    def _names(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    @cached_property
    def _takes_argument_objects(self) -> bool:
        """A template that wants a call's arguments as a string fails on an object, or prints Python's form of it."""
        text = self._try([_QUESTION, _calling({_PROBE: 1})])
        return text is not None and repr(_PROBE) not in text

    @cached_property
    def _prints_argument_text(self) -> bool:
        return f'{{"{_PROBE}' in (self._try([_QUESTION, _calling(f'{{"{_PROBE}')]) or "")

    @cached_property
    def _assembled_tokens(self) -> list[str]:
        """Control tokens that the template puts together, as in '<|' + role + '|>', and so cannot be marked in it."""
        answer = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}
        result = {"role": "tool", "content": "1", "tool_call_id": "123456789"}
        chats: list[list[Message]] = [[{"role": role, "content": "Hi"}, _QUESTION] for role in ("system", "developer")]
        chats += [[_QUESTION, answer, _QUESTION], [_QUESTION, answer]]
        chats += [[_QUESTION, self._adapted(_calling({"a": 1})), result]]
        options: list[dict[str, Any]] = [{"enable_thinking": on, "thinking": on} for on in (False, True)]
        texts = [self._try(chat, **more) for chat in chats for more in (*options, {"tools": [_PROBE_TOOL]})]
        return self.controls.found_in("\n".join(filter(None, texts)))

    def _adapted_chat(self, messages: Sequence[Message]) -> list[Message]:
        """Changes only what the template would drop or misplace. Each probe runs when it is first needed."""
        chat = [self._adapted(message) for message in messages]
        calling = [message for message in chat if message.get("tool_calls")]
        if any(message["role"] in INSTRUCTING for message in chat[1:]) and not self._prints_later_system:
            chat = history.with_one_system_message(chat)
        if any(len(message["tool_calls"]) > 1 for message in calling) and self._prints_one_call_only:
            chat = history.with_one_call_a_message(chat)
        if any(message.get("content") for message in calling) and self._prints_content_after_calls:
            chat = history.with_content_before_calls(chat)
        return list(map(history.with_thinking_field, chat)) if self._is_harmony else chat

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        if not message.get("tool_calls"):
            return message
        calls = [
            {**call, "function": {**call["function"], "arguments": self._arguments(call["function"].get("arguments"))}}
            for call in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}

    def _arguments(self, given: str | Mapping[str, Any] | None) -> str | Mapping[str, Any]:
        if not isinstance(given, str) or not given.strip():
            value = given if isinstance(given, Mapping) else {}
            return value if self._takes_argument_objects else to_json(value)
        if not self._takes_argument_objects:
            return given
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := load_json(given), dict | None):
                to_json(parsed).encode()  # An escape in the text may have become a lone surrogate.
                return parsed or {}
        # A call that was cut short stays in the client's history, and must not fail every later turn.
        return given if self._prints_argument_text else {"arguments": given}

    def _try(self, messages: Sequence[Message], **variables: Any) -> str | None:
        try:
            return self._render(messages, variables)
        except InvalidRequestError:
            return None

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if self.image_token or self._takes_only_parts:
            messages = [with_parts(message, self._takes_only_parts) for message in messages]
        return self._template.render({**self._defaults, **variables, "messages": messages})

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some multimodal models' templates drop a content that is a string, or fail on it."""

        def prints(content: object) -> bool:
            with suppress(InvalidRequestError):
                chat = [{"role": "user", "content": content}]
                return _PROBE in self._template.render({**self._defaults, "messages": chat})
            return False

        return "image" in self.source and not prints(_PROBE) and prints([{"type": "text", "text": _PROBE}])


def _ever_plainer(
    messages: list[Message], variables: Mapping[str, Any], keeps_last: bool
) -> Iterator[tuple[list[Message], Mapping[str, Any]]]:
    """The chat as it is, and then in forms that ask less and less of a template that refuses it."""
    yield messages, variables
    if tools := variables.get("tools"):
        variables = {**variables, "tools": list(map(history.completed_tool, tools))}
        yield messages, variables
    ordered = history.in_strict_order(messages, keeps_last)
    yield ordered, variables
    if any(message.get("tool_calls") for message in ordered):  # Mistral's older templates take calls or content.
        yield [{**m, "content": ""} if m.get("tool_calls") else m for m in ordered], variables
    yield history.as_plain_text(messages, keeps_last), variables


def _calling(arguments: object, name: str = "f") -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def load_chat_template(
    folder: Path,
    flag: str | None,
    named_tokens: Mapping[str, str],
    control_tokens: Collection[str] = (),
    tool_syntax: str | None = None,
) -> ChatTemplate | None:
    """Take --chat-template, else the checkpoint's template files, else those in its configs, else a built-in one."""
    build = partial(ChatTemplate, named_tokens=named_tokens, control_tokens=control_tokens)
    if flag is not None:
        if _has_tags(flag) and not os.path.exists(flag):
            return build(flag, "--chat-template")
        return build(read_text(Path(os.path.expanduser(flag))), flag)
    sources = _checkpoint_templates(folder)
    if "default" not in sources:
        path = _BUILT_IN / f"{tool_syntax}.jinja"
        return build(read_text(path), str(path)) if path.exists() else None
    template = build(*sources["default"])
    if "tool_use" in sources:
        template.for_tools = build(*sources["tool_use"])
    return template


def _checkpoint_templates(folder: Path) -> dict[str, tuple[str, str]]:
    """Each template's source and origin, by name."""
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    sources = {name: (read_text(path), str(path)) for name, path in paths.items() if path.exists()}
    return sources if "default" in sources else _configured_templates(folder) | sources


def _configured_templates(folder: Path) -> dict[str, tuple[str, str]]:
    origin = str(folder / "tokenizer_config.json")
    given = read_tokenizer_config(folder).get("chat_template")
    if not given and (path := folder / "chat_template.json").exists():  # Older multimodal checkpoints have only this.
        origin, given = str(path), read_json_object(path).get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    named = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(source, str) for source in named.values() if source):
        raise ConfigError(f"'chat_template' in {origin} must be a string, or a list of named templates.")
    return {name: (source, origin) for name, source in named.items() if source}


def _has_tags(text: str) -> bool:
    return "{{" in text or "{%" in text
