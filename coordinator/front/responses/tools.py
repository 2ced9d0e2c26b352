"""A response's tools, as the functions of a chat. Models know no other kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from shardline.coordinator.front.fields import JsonObject, RequestModel, brief, by_type, invalid, must_be, up_to
from shardline.coordinator.front.grammar.builder import MAX_GRAMMAR_LENGTH, unusable
from shardline.coordinator.front.grammar.client_lark import as_regex
from shardline.coordinator.front.limits import MAX_NAMESPACE_LENGTH, MAX_TOOL_GRAMMAR_LENGTH, MAX_TOOLS
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.text.schemas import UnsupportedSchemaError
from shardline.errors import InvalidRequestError

CUSTOM_ARGUMENT = "input"  # A custom tool is a function of this one string.


class ToolName(RequestModel):
    name: str
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        """As the model knows it."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class FunctionTool(RequestModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class TextInput(RequestModel):
    type: Annotated[Literal["text"], must_be("'text' or 'grammar'")]


class GrammarInput(RequestModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(RequestModel):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[TextInput | GrammarInput | None, by_type({"grammar": GrammarInput}, TextInput)] = None


class NamespaceTool(RequestModel):
    type: Literal["namespace"]
    name: str = Field(max_length=MAX_NAMESPACE_LENGTH)
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, by_type({"custom": CustomTool}, FunctionTool)]], up_to(MAX_TOOLS)
    ]


class HostedTool(RequestModel):
    """Any other, such as web search."""

    type: str


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | HostedTool,
    by_type({"function": FunctionTool, "custom": CustomTool, "namespace": NamespaceTool}, HostedTool),
]


class ForcedTool(ToolName):
    type: Annotated[Literal["function", "custom"], must_be("'function' or 'custom': this server runs no hosted tool")]
    name: str = ""  # With a default, so that a hosted tool's type is the first fault.


class AllowedTool(ToolName):
    type: str
    name: str = ""


class AllowedToolsOnly(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[AllowedTool], up_to(MAX_TOOLS)] = Field(default_factory=list)


def _choose(choice: Any) -> Any:
    if isinstance(choice, dict):
        return (AllowedToolsOnly if choice.get("type") == "allowed_tools" else ForcedTool).model_validate
    return None


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | ForcedTool | AllowedToolsOnly,
    must_be("'none', 'auto', 'required' or an object that names a tool", _choose),
]


@dataclass(frozen=True, slots=True)
class Function:
    """What is remembered of a tool, to name its calls and its faults as the client would."""

    name: str
    namespace: str | None
    is_custom: bool
    field: str


@dataclass(frozen=True, slots=True)
class ChatTools:
    functions: dict[str, Function]  # By the name that the model knows.
    fields: Json  # A chat's `tools` and `tool_choice`.
    enforced: dict[str, Json]  # The parameters of custom tools that have a grammar, which the model is not shown.


def as_chat_tools(tools: Sequence[AnyTool], choice: ToolChoice) -> ChatTools:
    functions, definitions, enforced = dict[str, Function](), dict[str, Json](), dict[str, Json]()
    grammar_length = regex_length = 0
    for field, namespace, preface, tool in _flattened(tools):
        if (name := ToolName(name=tool.name, namespace=namespace).full_name) in functions:
            raise invalid(f"{field}.name", tool.name, "unlike the other tools' names")
        if len(functions) == MAX_TOOLS:
            raise InvalidRequestError(f"'tools' has over {MAX_TOOLS} tools in all. Send fewer.", "tools")
        functions[name] = Function(tool.name, namespace, isinstance(tool, CustomTool), field)
        texts = [preface, tool.description]
        if isinstance(tool, FunctionTool):
            rest: Json = {"parameters": tool.parameters, "strict": tool.strict}
        else:
            rest = {"parameters": _one_string()}
            if isinstance(grammar := tool.format, GrammarInput):
                if (grammar_length := grammar_length + len(grammar.definition)) > MAX_TOOL_GRAMMAR_LENGTH:
                    raise unusable("tools", f"their grammars have over {MAX_TOOL_GRAMMAR_LENGTH} characters")
                texts.append(f"`{CUSTOM_ARGUMENT}` must match this {grammar.syntax} grammar:\n{grammar.definition}")
                regex = _regex(grammar, f"{field}.format")
                if (regex_length := regex_length + len(regex)) > MAX_GRAMMAR_LENGTH:
                    raise unusable("tools", "their grammars are too large once their rules are written out")
                enforced[name] = _one_string(pattern=f"^({regex})$")
        function = {"name": name, "description": "\n\n".join(filter(None, texts)) or tool.description, **rest}
        definitions[name] = {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}

    chosen: str | Json
    if isinstance(choice, AllowedToolsOnly):
        listed = [(f"tool_choice.tools[{index}]", entry) for index, entry in enumerate(choice.tools)]
        allowed = {name for field, entry in listed for name in _find(functions, field, entry)}
        functions, chosen = {name: each for name, each in functions.items() if name in allowed}, choice.mode
    elif isinstance(choice, ForcedTool):
        chosen = {"function": {"name": _find(functions, "tool_choice", choice)[0]}}
    else:
        chosen = choice
    return ChatTools(functions, {"tools": [definitions[name] for name in functions], "tool_choice": chosen}, enforced)


def _flattened(tools: Sequence[AnyTool]) -> Iterator[tuple[str, str | None, str, FunctionTool | CustomTool]]:
    """Each tool's field, namespace and preface. A namespace's description is the preface of its first tool."""
    for index, tool in enumerate(tools):
        if isinstance(tool, NamespaceTool):
            for inner, member in enumerate(tool.tools):
                yield f"tools[{index}].tools[{inner}]", tool.name, "" if inner else tool.description, member
        elif not isinstance(tool, HostedTool):
            yield f"tools[{index}]", None, "", tool


def _find(functions: dict[str, Function], field: str, wanted: ForcedTool | AllowedTool) -> list[str]:
    if wanted.type == "namespace":
        return [name for name, each in functions.items() if each.namespace == wanted.name]
    if wanted.type not in ("function", "custom"):
        return []
    if wanted.full_name in functions:
        return [wanted.full_name]
    found = [name for name, each in functions.items() if each.name == wanted.name and not wanted.namespace]
    if len(found) != 1:
        raise invalid(f"{field}.name", wanted.name, f"the name of one of 'tools': {brief(list(functions))}")
    return found


def _one_string(**keywords: str) -> Json:
    properties = {CUSTOM_ARGUMENT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}


def _regex(grammar: GrammarInput, field: str) -> str:
    if grammar.syntax == "regex":
        return grammar.definition
    try:
        return as_regex(grammar.definition)
    except UnsupportedSchemaError as error:
        raise unusable(field, str(error)) from None
