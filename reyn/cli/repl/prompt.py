"""The line that the user types, and the live area above it."""

import shutil
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy

from reyn.cli.common import note, safe, say, utf8
from reyn.cli.repl import slash
from reyn.cli.repl.attachment import SPINNER_SECONDS, Attachment
from reyn.errors import ReynError, StoreError
from reyn.project.location import STATE, prepare

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
MENU_ROWS = 4


def run_repl(root: Path, agent: str, model: str | None, *, interactive: bool) -> None:
    prepare(root)
    repl = _Repl(root, agent, model, interactive)
    say(f"reyn, in {root}. /help lists the commands; Ctrl-D leaves.\n")
    with StdoutProxy(sleep_between_writes=0.01, raw=True) as proxy:
        above_prompt = cast(TextIO, proxy)
        with redirect_stdout(above_prompt), redirect_stderr(above_prompt):
            repl.run()


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError):  # on a full disk, it is for the log to refuse the line and say why
            super().store_string(string)


class _Repl(Completer):
    def __init__(self, root: Path, agent: str, model: str | None, interactive: bool) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("c-c")(_clear_or_interrupt)
        self._session: PromptSession[str] = PromptSession(
            self._message,
            history=_History(root / STATE / "chat_history"),
            completer=self,
            key_bindings=keys,
            reserve_space_for_menu=MENU_ROWS,
        )
        self._session.app.before_render += self._leave_on_failure
        self._chat = Attachment(root, agent, model, self._session.app.invalidate)
        self._interactive = interactive
        self._question: int | None = None  # what the line being typed answers

    def run(self) -> None:
        self._chat.start()
        try:
            with suppress(EOFError):
                start = ""
                while True:
                    start = self._turn(start) or ""
            if self._chat.fleet.activity().tasks:
                note("Unfinished work is kept: `reyn chat` or `reyn resume` carries it on.")
        finally:
            self._chat.close()

    def _turn(self, start: str) -> str | None:
        """Read one line and act on it. Gives the text that the next one starts with."""
        try:
            line = self._session.prompt(default=start)
        except KeyboardInterrupt:
            if not self._chat.cancel():
                say("Nothing to cancel. Ctrl-D leaves.")
            return None
        try:
            return self._act(utf8(line, "the line"))
        except KeyboardInterrupt:
            return None
        except StoreError:
            raise
        except ReynError as error:
            if error is self._chat.failure:
                raise
            note(f"error: {error}")
            return None

    def _act(self, line: str) -> str | None:
        if line.startswith("/") and not line.startswith("//"):
            return slash.run(self._chat, line)
        text = line.removeprefix("/")
        if text.strip() and self._question is None:
            self._chat.send(text, interactive=self._interactive)
        elif text.strip():
            self._chat.fleet.answer(self._question, text)
        return None

    def _leave_on_failure(self, sender: object) -> None:
        app = self._session.app
        if self._chat.failure and app.future and not app.future.done():
            app.exit(exception=self._chat.failure)

    def _message(self) -> StyleAndTextTuples:
        # A question that arrives in the middle of a line must not turn that line into its answer.
        if not self._session.default_buffer.text and not self._session.app.is_done:
            question = self._chat.question()
            self._question = question.id if question else None
        label = (
            ("bold ansicyan", f"{safe(self._chat.agent)}> ")
            if self._question is None
            else ("bold ansiyellow", f"answer {self._question}> ")
        )
        return [label] if self._session.app.is_done else [*self._live(), label]

    def _live(self) -> StyleAndTextTuples:
        activity = self._chat.activity
        if activity is None or not activity.tasks:
            return []
        from reyn.cli.repl import display

        columns, rows = shutil.get_terminal_size()
        draft = activity.drafts.get(self._chat.agent)
        lines = to_formatted_text(ANSI(display.draft(draft, max(rows - MENU_ROWS - 4, 1)))) if draft else []
        moving = any(task.status == "working" for task in activity.tasks)
        mark = SPINNER[int(time.monotonic() / SPINNER_SECONDS) % len(SPINNER)] if moving else "·"
        status = display.preview(display.status(activity.tasks) or "waiting", max(columns - 3, 1))
        return [*lines, ("ansibrightblack", f"{mark} {status}\n")]

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, typed = document.text_before_cursor.partition(" ")
        activity = self._chat.activity
        options: dict[str, str] = {}
        if name.startswith("/") and not space:
            typed, options = name, {key: command.summary for key, command in slash.COMMANDS.items()}
        elif name == "/attach":
            options = dict.fromkeys(self._chat.names, "")
        elif name == "/cancel" and activity:
            options = {str(task.id): task.agent for task in activity.tasks}
        elif name == "/answer" and activity:
            options = {str(question.id): question.agent for question in activity.questions}
        for option, about in options.items():
            if option.startswith(typed):
                yield Completion(option, -len(typed), display_meta=about)


def _clear_or_interrupt(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=KeyboardInterrupt)
