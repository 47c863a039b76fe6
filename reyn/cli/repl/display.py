"""Messages and work in progress, as text for a terminal. Only a reply's Markdown is interpreted."""

import io
import shutil
from collections.abc import Iterator
from functools import lru_cache

from markdown_it import MarkdownIt
from rich.console import Console, Group, RenderableType
from rich.markdown import Markdown
from rich.text import Text

from reyn.api.results import Message, TaskInfo
from reyn.cli.common import safe

MAX_MARKDOWN_CHARACTERS = 100_000  # a longer reply is printed as it is
MAX_NAMED_WORKERS = 6

# rich would drop HTML, images and link definitions; entities and autolinks can spell control codes.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["entity", "autolink", "image", "reference"])
)


def message(said: Message) -> str:
    agent, text = safe(said.agent), safe(said.text)
    if said.kind == "interim":
        return _drawn(Text(f"{agent}: {text}", "dim"))
    if said.kind == "error":
        return _drawn(Text.assemble((f"{agent} error: ", "bold red"), text, "\n"))
    if said.kind == "question":
        choices = safe(" | ".join(said.suggestions)) or "TEXT"
        how = (f"\n/answer {said.id} {choices}\n", "dim")
        return _drawn(Text.assemble((f"{agent} asks: ", "bold yellow"), text, how))
    return _drawn(Group(Text(agent, "bold green"), _markdown(text), Text()))


@lru_cache(maxsize=1)
def draft(text: str, rows: int) -> str:
    """The end of a reply that is still being written."""
    return "".join(_drawn(_markdown(safe(text))).splitlines(keepends=True)[-rows:])


def status(tasks: list[TaskInfo]) -> str:
    """Who is working, and who waits for an answer."""
    parts = []
    for state, label in (("working", "working"), ("asking", "waiting for an answer")):
        names = list(dict.fromkeys(_worker(task) for task in tasks if task.status == state))
        more = f" and {len(names) - MAX_NAMED_WORKERS} more" if len(names) > MAX_NAMED_WORKERS else ""
        if names:
            parts.append(f"{', '.join(names[:MAX_NAMED_WORKERS])}{more} {label}")
    return "; ".join(parts)


def task_tree(tasks: list[TaskInfo]) -> Iterator[str]:
    known = {task.id for task in tasks}
    children: dict[int, list[TaskInfo]] = {}
    for task in reversed(tasks):
        children.setdefault(task.parent if task.parent in known else 0, []).append(task)
    stack = [(0, task) for task in children.get(0, ())]
    while stack:
        depth, task = stack.pop()
        yield f"{task.id:>6}  {task.status:<8} {'  ' * depth}{task.agent}: {preview(task.text, 50)}"
        stack += ((depth + 1, child) for child in children.get(task.id, ()))


def preview(text: str, cells: int) -> str:
    line = Text(safe(" ".join(text.split())))
    line.truncate(cells, overflow="ellipsis")
    return line.plain


def _worker(task: TaskInfo) -> str:
    return f"{task.agent} ({preview(task.text, 24)})" if task.kind in ("run", "op") else task.agent


def _markdown(text: str) -> RenderableType:
    if len(text) > MAX_MARKDOWN_CHARACTERS:
        return Text(text)
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _PARSER.parse(text)
    for block in markdown.parsed:
        for token in block.children or ():
            if token.type == "softbreak":  # in a chat, a line break is meant
                token.type = "hardbreak"
    return markdown


def _drawn(renderable: RenderableType) -> str:
    out = io.StringIO()
    width = shutil.get_terminal_size().columns
    Console(file=out, force_terminal=True, color_system="standard", width=width).print(renderable)
    return "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines())
