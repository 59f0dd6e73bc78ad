"""Choosing among given options, by the probability that the model's reply opens with each.

spellings   which option a text opens with
walk        sums that probability over the tokens that spell each option
choose      one call from start to finish, and what it returns
"""
