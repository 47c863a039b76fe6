"""The MCP server: a front end through which other programs call the agents."""
