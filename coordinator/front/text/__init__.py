"""Text in and out: the tokenizer, chat templates, and the syntaxes of reasoning and tool calls."""
