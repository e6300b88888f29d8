"""The public functions, as the tracer calls them: on tensors, and loaded only when first used."""

from typing import Any

import jitkern

jk: Any = jitkern  # its type stub describes calls on arrays
