"""One file a kind: its attributes, checks, implementations and gradient.

A kind that needs more has files that start with its name, as `rnn_steps` beside `rnn`.
"""
