"""Kernels that combine taps: rows or pixels picked by an index, an offset table or a window."""
