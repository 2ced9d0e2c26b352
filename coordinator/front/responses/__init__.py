"""OpenAI's Responses API, as an adapter over the chat request and the one output path."""
