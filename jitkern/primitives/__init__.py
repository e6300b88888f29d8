"""One file a kind: its attributes, checks, implementations and gradient."""
