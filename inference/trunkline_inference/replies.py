"""Starts a model's replies, each with its parser, grammar and drafter."""

from collections.abc import Sequence

import numpy as np

from trunkline_inference.drafts.corpus import DraftCorpus
from trunkline_inference.grammar.compiler import GrammarCompiler
from trunkline_inference.grammar.guide import Guide
from trunkline_inference.prompt.encoder import EncodedPrompt
from trunkline_inference.prompt.rendering import ChatFormat, Prompt
from trunkline_inference.reply import Reply
from trunkline_inference.syntax.json_calls import JsonCalls
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.tokenizer import Tokenizer
from trunkline_protos.conversation_pb2 import Conversation


class Replies:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._format = chat_format
        self._grammars = GrammarCompiler(tokenizer, chat_format.syntax)
        self._corpus = DraftCorpus(tokenizer, isinstance(chat_format.syntax, JsonCalls))

    def start(
        self, conversation: Conversation, prompt: Prompt, encoded: EncodedPrompt, tools: ToolLookup
    ) -> Reply:
        grammars = self._grammars.for_turn(conversation, prompt, tools)
        return Reply(
            self._vocabulary,
            self._format.parser(prompt, tools, conversation.tool_choice.single_call),
            Guide(grammars, self._grammars.tokenizer, self._format.syntax, tools),
            self._corpus.drafter(conversation, encoded),
        )

    def remember(self, tenant: str, prompt: EncodedPrompt, reply: Reply, output: Sequence[int]) -> None:
        """Keeps a finished turn for later drafts to copy from."""
        self._corpus.remember(tenant, prompt, np.array(output, np.int32), reply.drafter.output_sources)
