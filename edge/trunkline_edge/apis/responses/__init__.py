"""OpenAI's Responses API. Only `routes` needs a web framework."""
