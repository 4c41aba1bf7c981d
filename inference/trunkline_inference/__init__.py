"""The inference worker: prompts, call syntax, grammars, the scheduler and the engines."""
