description: Anthropic's Claude Code
package: "@anthropic-ai/claude-code"
version: 2.1.358
command: claude
install:
  - apt-get install -y --no-install-recommends nodejs npm
  - npm install --global --no-audit --no-fund {{ package }}@{{ version }}

# The sandbox is the boundary, and nobody is there to answer a prompt.
skips_permissions: true
arguments:
  - --print
  - --verbose
  - --output-format=stream-json
  - --dangerously-skip-permissions
  - --tools=Bash,Read,Edit,Write,Glob,Grep,Skill
  # A workspace can hold settings from the seed or from a peer's attempt. They must not steer the CLI.
  - --setting-sources=user
  - --strict-mcp-config
  - --mcp-config={{ home }}/.claude/coral-mcp.json
  - "{% if model %}--model={{ model }}{% endif %}"
start: ["--", "{{ prompt }}"]
resume: ["--resume={{ conversation }}", "--", "{{ prompt }}"]
lost_conversation: No conversation found
# After SIGINT the model would read that the user refused its tool call and wants it to stop and wait.
interrupt: SIGTERM

env:
  ANTHROPIC_BASE_URL: "{{ model_url }}"
  ANTHROPIC_API_KEY: "{{ model_key }}"
  IS_SANDBOX: "1"
  CLAUDE_CODE_TMPDIR: "{{ scratch }}"
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  DISABLE_AUTOUPDATER: "1"
files:
  .claude/coral-mcp.json: |
    {"mcpServers": {"coral": {
      "type": "http",
      "url": {{ mcp_url | tojson }},
      "headers": {"Authorization": "Bearer ${CORAL_TOKEN}"},
      "alwaysLoad": true,
      "timeout": 3600000
    }}}
instructions: .claude/CLAUDE.md
skills: .claude/skills
events: claude

credential:
  wire: anthropic
  key_variable: ANTHROPIC_API_KEY
  url_variable: ANTHROPIC_BASE_URL
  default_url: https://api.anthropic.com
  header: x-api-key
  paths: [/v1/messages, /v1/messages/count_tokens]
