"""The MCP server, which is how agents reach a run. It calls only `Run` and `AgentSession`.

- `tools/`: the tools. Start here to add one.
- `protocol.py`: lists the tools, resources and prompt, and turns MCP requests into calls of a tool.
- `http.py`: the HTTP server. `middleware.py` authenticates and limits its requests.
- `delivery.py`: puts notices in replies, and learns whether they arrived.
- `stdio.py`: a bridge from standard streams to the HTTP server.
"""
