"""One module a family. Each has `NAMED`, a list of cases, and may have `draw`, which makes a random one."""
