"""From tokens to text.

transcript    one sequence's tokens and bytes, and how much of them is final
detokenizer   final bytes as chunks, and a whole transcript as a sample
"""
