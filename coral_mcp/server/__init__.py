"""The front for agents: MCP tools, resources and prompts, over HTTP or standard streams."""
