"""NumPy's functions on tensors, under NumPy's names and signatures. `functions.py` finds them by name."""

from typing import Any

import jitkern

jk: Any = jitkern  # its functions load when first used; its type stub describes calls on arrays, not tensors
