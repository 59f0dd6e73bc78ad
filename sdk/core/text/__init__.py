"""From tokens to text.

stops         finds stop strings, and how much text to hold back for one
channels      parts the text into a thinking block and the answer
transcript    one sequence's tokens and bytes, and how much of them is final
detokenizer   final bytes as chunks, and a whole transcript as a sample
"""
