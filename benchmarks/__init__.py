"""Time jitkern against its peers and the machine's limits: `python -m benchmarks --help`."""
