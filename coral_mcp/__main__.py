from coral_mcp.cli import main

main()
