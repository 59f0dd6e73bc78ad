"""Model families: which there are, which one a model is of, and how to prompt and constrain it.

families   the table; no other file spells a family's markers
history    messages in the shape that a chat template takes
trials     what a chat template does with trial conversations
derive     finds a model's format, from those trials and its control tokens
prompts    fits a prompt to that format, and writes the tools in where the template has no place for them
masks      llguidance's token masks, for the backends that hold the tokenizer
"""
