"""reyn beside LangGraph and DBOS. See docs/benchmarks.md."""
