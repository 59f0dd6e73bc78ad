"""What a call returns.

result       samples and chunks, with the call's fidelity and trace
plain        a result as JSON data
completion   a result in the shape of OpenAI's Chat Completions
experience   a result as training records, which training pads and weighs
"""
