"""Programs that run inside sandboxes. They import only the standard library and `coral_mcp.grader`."""
