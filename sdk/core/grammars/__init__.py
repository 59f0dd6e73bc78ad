"""The grammars of tool calls and typed output.

matcher     follows text through a grammar, and builds the grammar of a schema or a regular expression
vocabulary  a backend's tokens, arranged so that a matcher can judge all of them at once
notations   the two grammar languages: GBNF for servers, and Lark for llguidance
values      grammars of the values that a JSON schema allows
calls       the grammar of a turn of tool calls, in a model's own markup or as one JSON object
"""
