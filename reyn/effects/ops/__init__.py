"""The outside-world half of the ops. The core has judged each one before it arrives here."""

from reyn.effects.ops.disk import Blobs, apply_change, file_hash
from reyn.effects.ops.runner import Ops
from reyn.effects.ops.sandbox import sandbox_problem

__all__ = ["Blobs", "Ops", "apply_change", "file_hash", "sandbox_problem"]
