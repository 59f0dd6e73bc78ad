"""What a call returns.

usage        what it cost, and why a sample ended
sample       one reply, and the chunks that it streams in
trace        every step on the way, for trace=True
experience   samples as training records, with their sampling_masks
turns        the records of an episode, joined
training     records, padded and weighed for a training step
preferences  rejected texts beside the texts that took their place
completion   samples in the shape of OpenAI's Chat Completions
result       all of these together; plain has it as JSON data
delegated    a result on its way from a gateway
"""
