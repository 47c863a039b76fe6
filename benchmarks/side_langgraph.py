"""LangGraph with SqliteSaver and durability="sync". Each chain is a new thread, so it carries no history."""

import operator
import sqlite3
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from benchmarks.work import Figures, check, folder_bytes, median_seconds, serve, text


class State(TypedDict):
    texts: Annotated[list[str], operator.add]


def extend(texts: list[str], writes: list[list[str]]) -> list[str]:
    return [*texts, *(item for write in writes for item in write)]


class Chat(TypedDict):
    texts: Annotated[list[str], DeltaChannel(extend, snapshot_frequency=1000)]


def compiled(builder: Any, folder: Path) -> Any:
    connection = sqlite3.connect(folder / "checkpoints.db", check_same_thread=False)
    check("SQLite's synchronous setting", connection.execute("PRAGMA synchronous").fetchone(), (2,))
    return builder.compile(checkpointer=SqliteSaver(connection))


def thread(**more: Any) -> dict[str, Any]:
    return {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 10_000, **more}


def line(folder: Path, calls: int, model: Callable[[str], str]) -> Any:
    builder = StateGraph(State)
    builder.add_sequence(
        [(f"call{n}", lambda state: {"texts": [model(state["texts"][-1])]}) for n in range(calls)]
    )
    return compiled(builder.add_edge(START, "call0"), folder)


def chain(folder: Path, hops: int, repeats: int, url: str = "") -> Figures:
    model: Callable[[str], Any] = lambda prompt: text()  # noqa: E731
    if url:
        from langchain_openai import ChatOpenAI

        client = ChatOpenAI(model="instant", base_url=url, api_key="none")
        model = lambda prompt: client.invoke(prompt).content  # noqa: E731
    graph = line(folder, 2 * hops + 1, model)

    def run() -> None:
        check(
            "texts",
            len(graph.invoke({"texts": [text()]}, thread(), durability="sync")["texts"]),
            2 * hops + 2,
        )

    return {"seconds": median_seconds(run, repeats)}


def fanout(folder: Path, width: int, repeats: int) -> Figures:
    builder = StateGraph(State)
    for node in ("lead", "worker", "join"):
        builder.add_node(node, lambda state: {"texts": [text()]})
    builder.add_conditional_edges(
        "lead", lambda state: [Send("worker", {"texts": [text()]}) for _ in range(width)]
    )
    graph = compiled(builder.add_edge(START, "lead").add_edge("worker", "join"), folder)

    def run(workers: int | None) -> None:
        result = graph.invoke({"texts": [text()]}, thread(max_concurrency=workers), durability="sync")
        check("texts", len(result["texts"]), width + 3)

    return {"seconds": min(median_seconds(lambda n=n: run(n), repeats) for n in (None, 2))}


def concurrent(folder: Path, chains: int, repeats: int) -> Figures:
    graph = line(folder, 7, lambda prompt: text())

    def run(workers: int) -> None:
        configs = [thread(max_concurrency=workers) for _ in range(chains)]
        results = graph.batch([{"texts": [text()]} for _ in configs], configs, durability="sync")
        check("texts", [len(result["texts"]) for result in results], [8] * chains)

    return {"seconds": min(median_seconds(lambda n=n: run(n), repeats) for n in (2, chains))}


def storage(folder: Path, turns: int) -> Figures:
    builder = StateGraph(Chat).add_node("reply", lambda state: {"texts": [text()]}, input_schema=Chat)
    graph, config = compiled(builder.add_edge(START, "reply"), folder), thread()
    for _ in range(turns):
        result = graph.invoke({"texts": [text()]}, config, durability="sync")
    check("texts", len(result["texts"]), 2 * turns)
    graph.checkpointer.conn.close()
    return {"bytes": folder_bytes(folder)}


if __name__ == "__main__":
    serve({"chain": chain, "fanout": fanout, "concurrent": concurrent, "storage": storage})
