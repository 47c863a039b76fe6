"""Tools for testing a team without a real model."""

from reyn.testing._scripted import ScriptedModel, action, delegate, phase_output, silence, tool

__all__ = ["ScriptedModel", "action", "delegate", "phase_output", "silence", "tool"]
