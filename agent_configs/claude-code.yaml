description: Anthropic's Claude Code
package: "@anthropic-ai/claude-code"
version: 2.1.358
command: claude
default_model: sonnet

# The sandbox is the boundary, and nobody is there to answer a prompt.
skips_permissions: true
arguments:
  - --print
  - --verbose
  - --output-format=stream-json
  - --dangerously-skip-permissions
  - --tools=Bash,Read,Edit,Write,Glob,Grep,Skill{{ ',WebSearch,WebFetch' if web }}
  # A workspace can hold settings from the seed or from a peer's attempt. They must not steer the CLI.
  - --setting-sources=user
  - --strict-mcp-config
  - --mcp-config={{ home }}/.claude/coral-mcp.json
  - --model={{ model }}
start: ["--", "{{ prompt }}"]
resume: ["--resume={{ conversation }}", "--", "{{ prompt }}"]
lost_conversation: No conversation found
phrases:
  context_full: [Prompt is too long, exceed context limit, context window]
  usage_limit: [usage limit, hit your limit, limit reached, Credit balance is too low]
  bad_key: [Invalid API key, invalid x-api-key, authentication_error, OAuth token has expired]
# After SIGINT the model would read that the user refused its tool call and wants it to stop and wait.
interrupt: SIGTERM

env:
  # It runs in its provider's own mode, which decides its model ids and the form of its requests.
  ANTHROPIC_BASE_URL: "{{ model_url if not provider.cloud }}"
  ANTHROPIC_API_KEY: "{{ model_key if not (provider.cloud or subscription) }}"
  CLAUDE_CODE_OAUTH_TOKEN: "{{ model_key if subscription }}"
  CLAUDE_CODE_USE_BEDROCK: "{{ '1' if provider.cloud == 'bedrock' }}"
  ANTHROPIC_BEDROCK_BASE_URL: "{{ model_url if provider.cloud == 'bedrock' }}"
  CLAUDE_CODE_USE_MANTLE: "{{ '1' if provider.cloud == 'mantle' }}"
  ANTHROPIC_BEDROCK_MANTLE_BASE_URL: "{{ model_url if provider.cloud == 'mantle' }}"
  AWS_BEARER_TOKEN_BEDROCK: "{{ model_key if provider.cloud in ['bedrock', 'mantle'] }}"
  AWS_REGION: "{{ provider.region if provider.service }}"
  CLAUDE_CODE_USE_ANTHROPIC_AWS: "{{ '1' if provider.cloud == 'anthropic-aws' }}"
  ANTHROPIC_AWS_BASE_URL: "{{ model_url if provider.cloud == 'anthropic-aws' }}"
  ANTHROPIC_AWS_API_KEY: "{{ model_key if provider.cloud == 'anthropic-aws' }}"
  ANTHROPIC_AWS_WORKSPACE_ID: "{{ provider.workspace }}"
  CLAUDE_CODE_USE_FOUNDRY: "{{ '1' if provider.cloud == 'foundry' }}"
  ANTHROPIC_FOUNDRY_BASE_URL: "{{ model_url if provider.cloud == 'foundry' }}"
  ANTHROPIC_FOUNDRY_API_KEY: "{{ model_key if provider.cloud == 'foundry' }}"
  CLAUDE_CODE_USE_VERTEX: "{{ '1' if provider.cloud == 'vertex' }}"
  CLAUDE_CODE_SKIP_VERTEX_AUTH: "{{ '1' if provider.cloud == 'vertex' }}"
  ANTHROPIC_VERTEX_BASE_URL: "{{ model_url if provider.cloud == 'vertex' }}"
  ANTHROPIC_AUTH_TOKEN: "{{ model_key if provider.cloud == 'vertex' }}"
  ANTHROPIC_VERTEX_PROJECT_ID: "{{ provider.project }}"
  CLOUD_ML_REGION: "{{ provider.region if provider.cloud == 'vertex' }}"
  CLAUDE_CODE_MAX_RETRIES: "3"
  # A model may think for minutes in silence. The supervisor, not the CLI, decides when that is too long.
  API_TIMEOUT_MS: "86400000"
  API_FORCE_IDLE_TIMEOUT: "0"
  CLAUDE_ENABLE_BYTE_WATCHDOG: "0"
  CLAUDE_ENABLE_STREAM_WATCHDOG: "0"
  CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS: "86400000"
  CLAUDE_STREAM_IDLE_TIMEOUT_MS: "86400000"
  # It would have the provider retry on another model, which the gateway refuses.
  CLAUDE_CODE_DISABLE_REFUSAL_FALLBACK: "1"
  # It would put git's log, whose titles peers write, in its system prompt, along with advice on pull requests.
  CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS: "1"
  IS_SANDBOX: "1"
  CLAUDE_CODE_TMPDIR: "{{ scratch }}"
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  DISABLE_AUTOUPDATER: "1"
hook: true
files:
  .claude/settings.json: |
    {"hooks": {"PostToolUse": [{"matcher": ".*", "hooks": [
      {"type": "command", "command": {{ (hook ~ " PostToolUse") | tojson }}, "timeout": 10}
    ]}]}, "modelOverrides": {{ provider.model_overrides or '{}' }} }
  .claude/coral-mcp.json: |
    {"mcpServers": {"coral": {
      "type": "http",
      "url": {{ mcp_url | tojson }},
      "headers": {"Authorization": "Bearer ${CORAL_TOKEN}", "Coral-Tool-Timeout": "3600"},
      "alwaysLoad": true,
      "timeout": 3600000
    }}}
instructions: .claude/CLAUDE.md
skills: .claude/skills
events: claude

settings:
  - {file: {folder_variable: CLAUDE_CONFIG_DIR, folder: .claude, name: settings.json}, name: claude, variables: env, overrides: true}
  - file: {folder_variable: CLAUDE_CODE_MANAGED_SETTINGS_PATH, folder: /etc/claude-code, name: managed-settings.json}
    name: claude
    variables: env
    overrides: true
  - file: {folder_variable: CLAUDE_CODE_MANAGED_SETTINGS_PATH, folder: /etc/claude-code, name: "managed-settings.d/*.json"}
    name: claude
    variables: env
    overrides: true
  - file: {folder_variable: CLAUDE_CODE_MANAGED_SETTINGS_PATH, folder: /Library/Application Support/ClaudeCode, name: managed-settings.json}
    name: claude
    variables: env
    overrides: true
  - file: {folder_variable: CLAUDE_CODE_MANAGED_SETTINGS_PATH, folder: /Library/Application Support/ClaudeCode, name: "managed-settings.d/*.json"}
    name: claude
    variables: env
    overrides: true
  - file: {folder: .claude, name: settings.json}
    variables: env
    untrusted: [CLAUDE_CODE_USE_BEDROCK, CLAUDE_CODE_USE_VERTEX, CLAUDE_CODE_USE_FOUNDRY, CLAUDE_CODE_USE_MANTLE,
      CLAUDE_CODE_USE_ANTHROPIC_*, ANTHROPIC_*BASE_URL, ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, AWS_PROFILE]
  - file: {folder: .claude, name: settings.local.json}
    variables: env
    untrusted: [CLAUDE_CODE_USE_BEDROCK, CLAUDE_CODE_USE_VERTEX, CLAUDE_CODE_USE_FOUNDRY, CLAUDE_CODE_USE_MANTLE,
      CLAUDE_CODE_USE_ANTHROPIC_*, ANTHROPIC_*BASE_URL, ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, AWS_PROFILE]
providers:
  - {use: bedrock, switch: CLAUDE_CODE_USE_BEDROCK}
  - {use: foundry, switch: CLAUDE_CODE_USE_FOUNDRY}
  - {use: anthropic-aws, switch: CLAUDE_CODE_USE_ANTHROPIC_AWS}
  - name: anthropic-google-cloud
    description: the Claude Platform on Google Cloud
    switch: CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD
    wire: anthropic
    how: It is not supported. Use Vertex AI, or unset CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD.
  - {use: mantle, switch: CLAUDE_CODE_USE_MANTLE}
  - {use: vertex, switch: CLAUDE_CODE_USE_VERTEX}
  - use: anthropic
    login:
      description: Claude subscription
      # That token lasts a year and is never refreshed, so any number of agents can share it.
      how: Run 'claude setup-token' and export the token as CLAUDE_CODE_OAUTH_TOKEN
      variable: CLAUDE_CODE_OAUTH_TOKEN
every_provider:
  certificate: "{{ env.CLAUDE_CODE_CLIENT_CERT }}"
  certificate_key: "{{ env.CLAUDE_CODE_CLIENT_KEY }}"
  passphrase: "{{ env.CLAUDE_CODE_CLIENT_KEY_PASSPHRASE }}"
  model: "{{ env.ANTHROPIC_MODEL or config.claude.model }}"
  model_id: "{{ env['ANTHROPIC_DEFAULT_' ~ model.partition('[')[0] | upper ~ '_MODEL'] }}"
  values:
    model_overrides: "{{ config.claude.modelOverrides | tojson if config.claude.modelOverrides }}"
  passed:
    - ANTHROPIC_DEFAULT_*MODEL*
    - ANTHROPIC_SMALL_FAST_MODEL
    - ANTHROPIC_BEDROCK_REGION_PREFIX
    - ANTHROPIC_BETAS
    - VERTEX_REGION_CLAUDE_*
    # Proxies and local servers need these.
    - CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS
    - CLAUDE_CODE_DISABLE_1M_CONTEXT
    - CLAUDE_CODE_DISABLE_THINKING
    - CLAUDE_CODE_DISABLE_ADAPTIVE_THINKING
    - CLAUDE_CODE_ATTRIBUTION_HEADER
    - CLAUDE_CODE_AUTO_COMPACT_WINDOW
    - CLAUDE_CODE_MAX_CONTEXT_TOKENS
    - CLAUDE_CODE_MAX_OUTPUT_TOKENS
    - MAX_THINKING_TOKENS
    - DISABLE_PROMPT_CACHING*
    - ENABLE_PROMPT_CACHING_1H*
