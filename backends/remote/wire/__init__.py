"""What the servers' formats share. A frozen request goes in, and typed events come out.

request            what to draft, in Forkpoint's terms
events             what a reply says, and the reader that turns payloads into events
route              the base class of each file in `servers/`
reply              one reply as it streams
extra_body         which of the caller's own fields a route applies
entries            from a server's logprob entries to steps
aligner            pairs text with entries, for servers that give no token ids
ids                makes steps of entries, for servers that give token ids
chunks, openai     OpenAI's request fields and streamed replies, with the variations that servers add
reasoning_fields   reasoning and signatures in earlier turns
templated          routes that send the model's own text, and so apply its chat template
tokenizing         routes whose server tokenizes: vLLM and SGLang
token_bytes        finds the bytes of the tokens that are only part of a character
"""
