"""Records calls as a graph of tensors, picks implementations, and lowers the graph to a plan."""
