"""Grammars that keep calls and JSON answers well formed, in the Lark dialect of llguidance."""
