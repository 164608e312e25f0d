"""How arrays lie in memory: channels-last, channels-first, or in oneDNN's blocked layouts."""

# Stored pickles name their class as `jdnn.layouts.Blocked`.
from jdnn.layouts.blocked import Blocked, Tensor, from_blocked, to_blocked

__all__ = ["Blocked", "Tensor", "from_blocked", "to_blocked"]
