"""pykka actors without threads. All use of pykka's hooks for new actor types is in this file."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import pykka

from actors._records import Crashed, Finished, Fired, Input, Interrupted
from actors._recovery import describe
from actors._rules import Effect, Timer, Work

if TYPE_CHECKING:
    from actors._runtime import Runtime

_NEVER = threading.Event()  # an address outlives any one actor object, so a reference never dies


class _Inbox:
    """Hands what is told or asked, from any thread, to the runtime's one queue."""

    __slots__ = ("address", "runtime")

    def __init__(self, runtime: "Runtime[Any]", address: str) -> None:
        self.runtime, self.address = runtime, address

    def put(self, envelope: Any, /) -> None:
        future = envelope.reply_to

        def reply(outcome: Any) -> None:
            if isinstance(outcome, Exception):
                future.set_exception((type(outcome), outcome, None))
            else:
                future.set(outcome)

        runtime = self.runtime
        runtime.loop.call_soon_threadsafe(runtime.post, self.address, envelope.message, "", future and reply)

    def get(self) -> Any:
        raise NotImplementedError("the commit loop takes messages; an actor does not")

    def empty(self) -> bool:
        return True


class EventSourcedActor(pykka.Actor):
    """The live side of one address: it takes that address's steps and keeps its work running.

    `Actor.__init__` and `Actor.start` are bypassed: they cost a uuid, a lock and an entry in a global list.
    """

    def __init__(self, runtime: "Runtime[Any]", address: str) -> None:
        self._runtime = runtime
        self.actor_urn = address
        self.running: dict[int, Callable[[], object] | None] = {}  # how to stop each piece of work
        self._deadlines: dict[int, int] = {}

    @property
    def actor_ref(self) -> pykka.ActorRef[Self]:
        """Made on request: the commit loop has the actor itself, and most live for a single commit."""
        self.actor_inbox, self.actor_stopped = _Inbox(self._runtime, self.actor_urn), _NEVER
        return pykka.ActorRef(self)

    @staticmethod
    def _create_actor_inbox() -> Any:
        raise NotImplementedError("the inbox needs an address; see actor_ref")

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return pykka.ThreadingFuture()

    def _start_actor_loop(self) -> None:
        """The commit loop is every actor's loop."""

    def on_receive(self, message: Any) -> None:
        """Decide one step, in place."""
        if type(message.message) is Fired:
            self._deadlines.pop(message.message.id, None)  # so that it is set again if it is still wanted
        self._runtime.world.run(message)

    def reconcile(self, work: Sequence[Work]) -> None:
        """Start what the state waits for, and stop what it no longer does. Call only after a commit."""
        before, self.running = self.running, {}
        for item in work:
            if type(item) is Timer:
                if self._deadlines.get(item.id) == item.at:
                    self.running[item.id] = before.pop(item.id)
                else:
                    self.running[item.id] = self._set(item)
            elif item.id in before:
                self.running[item.id] = before.pop(item.id)
            elif item.id > self._runtime.started_after:
                self.running[item.id] = self._start(cast(Effect, item))
            else:
                self.running[item.id] = None
                self._report(Interrupted(item.id), item.topic)
        for gone, stop in before.items():
            if gone not in self.running:
                self._deadlines.pop(gone, None)
            if stop:
                stop()

    def _set(self, timer: Timer) -> Callable[[], object]:
        self._deadlines[timer.id] = timer.at
        return self._runtime.call_at(timer.at, lambda: self._report(Fired(timer.id), timer.topic)).cancel

    def _start(self, effect: Effect) -> Callable[[], object]:
        task = self._runtime.loop.create_task(self._perform(effect))

        def stop() -> None:
            if task.cancel():
                self._runtime.stopping.add(task)
                task.add_done_callback(self._runtime.stopping.discard)

        return stop

    async def _perform(self, effect: Effect) -> None:
        outcome: Input
        try:
            outcome = Finished(effect.id, await self._runtime.perform(effect))
        except (Exception, asyncio.CancelledError) as error:
            outcome = Crashed(effect.id, describe(error))
        if effect.id in self.running:
            self._report(outcome, effect.topic)

    def _report(self, message: Input, topic: str) -> None:
        self._runtime.post(self.actor_urn, message, topic)
