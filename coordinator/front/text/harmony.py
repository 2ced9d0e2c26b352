"""Harmony, gpt-oss's format. A reply is a run of messages, `<|start|>HEADER<|message|>BODY<|end|>`.

A header names a channel, and for a call its recipient. The prompt ends inside the first header.
"""

from shardline.coordinator.front.text.syntaxes import ToolSyntax

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"  # The last two are stop tokens.
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

NAMESPACE = "functions."
CALLS = ToolSyntax(before_name=f"to={NAMESPACE}", after_name=" ")
EFFORTS = ("low", "medium", "high")  # The template prints any word, but the model knows only these.
