"""The grammar of a reply in harmony: free analysis, then a call or the final message."""

from shardline.coordinator.front.grammar.calls import arguments_schema
from shardline.coordinator.front.grammar.lark import ANY_TEXT, Lark, without
from shardline.coordinator.front.parsing.parser import ReplyForm
from shardline.coordinator.front.text.harmony import CHANNEL, CONSTRAIN, END, MARKERS, MESSAGE, NAMESPACE, START
from shardline.coordinator.front.text.reply_options import Tool


def harmony_reply(lark: Lark, form: ReplyForm, formatted: str | None) -> str:
    """`formatted` is the grammar of the final message's body, if that has a format."""
    text, next_header = without(ANY_TEXT, MARKERS), f"{END}{START}assistant"
    text_and_header = lark.literal(next_header, after=text)
    required = form.syntax is not None and form.tool_use.choice == "required"
    content_type = f'(" "? ({lark.literal(CONSTRAIN)})? "json")? {lark.literal(MESSAGE)}'
    continued = form.reasoning == "none"  # The prompt ends inside the final message.
    answers = []
    if not required:
        header = "" if continued else f"{lark.literal(CHANNEL + 'final')} {content_type}"
        answers.append(f"{header} {formatted or lark.lexeme(text)}")
    if form.syntax:
        call = lark.either(_call(lark, tool, content_type) for tool in form.tool_use.tools)
        may_speak = not required and formatted is None
        if continued:
            answers.append(f"{text_and_header if may_speak else lark.literal(next_header)} {call}")
        else:
            preamble = f"({lark.literal(CHANNEL + 'commentary')} {lark.literal(MESSAGE)} {text_and_header})?"
            answers.append(f"{preamble if may_speak else ''} {call}")
    analysis = "" if continued else f"({lark.literal(f'{CHANNEL}analysis{MESSAGE}')} {text_and_header})?"
    return f"{analysis} {lark.either(answers)}"


def _call(lark: Lark, tool: Tool, content_type: str) -> str:
    """The model writes the recipient after the channel, and the template before it."""
    channel, recipient = lark.literal(f"{CHANNEL}commentary"), lark.literal(f" to={NAMESPACE}{tool.name}")
    arguments = lark.json(arguments_schema(tool), tool.strict)
    return f"({channel} {recipient} | {recipient} {channel}) {content_type} {arguments}"
