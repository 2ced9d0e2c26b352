"""Text in and out: the tokenizer, chat templates, grammars, and turning drawn tokens into text and calls."""
