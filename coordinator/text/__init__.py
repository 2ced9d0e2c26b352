"""Text in and out: the tokenizer, chat templates, and turning drawn tokens back into text."""
