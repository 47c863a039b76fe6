"""The interactive chat: `prompt` reads, `slash` acts, `attachment` follows the fleet and `display` draws."""

from reyn.cli.repl.prompt import run_repl

__all__ = ["run_repl"]
