"""The grammar of a call in Qwen's JSON."""

from trunkline_inference.grammar.custom_text import custom_text
from trunkline_inference.grammar.json_values import JSON_STRING, JsonValues, exact_json
from trunkline_inference.grammar.lark import Rules, compile_error, spaced
from trunkline_inference.grammar.schemas import Schema, alternatives
from trunkline_inference.syntax.json_calls import OPENER
from trunkline_inference.syntax.words import CALL_CLOSE, MAX_NAME_BYTES
from trunkline_protos.conversation_pb2 import Tool


class JsonCallGrammar:
    opener = spaced(*OPENER)
    any_name = rf'/[^"\\\x00-\x1f]{{1,{MAX_NAME_BYTES // 4}}}/'
    after_name = '"\\"" ' + spaced(b",", b'"arguments"', b":")

    def function(self, rules: Rules, schema: Schema, strict: bool) -> str:
        if strict and not compile_error("start: " + exact_json(schema)):
            return self._around(rules.rule(exact_json(schema)))
        values = JsonValues(rules, schema)
        # Arguments are an object, whatever the schema forgets to say.
        objects = [values.simple(option | {"type": "object"}) for option in alternatives(schema, schema)]
        return self._around(rules.rule(*objects))

    def custom(self, rules: Rules, tool: Tool) -> str:
        text = rules.terminal(JSON_STRING)
        if tool.WhichOneof("format"):
            text = f'"\\"" {rules.rule(custom_text(tool, in_json_string=True))} "\\""'
        # The toolbroker takes the one string under any key.
        return self._around(f'"{{" GAP? {rules.terminal(JSON_STRING)} GAP? ":" GAP? {text} GAP? "}}"')

    def _around(self, arguments: str) -> str:
        return f"{self.after_name} GAP? {arguments} {spaced(b'}', CALL_CLOSE)}"
