"""The outside world: models, files, subprocesses, Python steps, the web and MCP servers."""
