# Text that shows the cause of an error, where a provider gives no code for it or a CLI prints none.
# These apply to every brand. A brand file adds its own under `phrases`, with the same keys.
context_full:
  [context_length_exceeded, prompt is too long, input is too long, context window, context length, input token count]
usage_limit: [usage limit]
bad_key: [api_key_invalid, api key not valid, api key expired, invalid_api_key, invalid api key]
# Not "exceeded your current quota": Gemini says that of a limit per minute.
no_credit:
  [insufficient_quota, credit balance, insufficient credit, insufficient balance, billing_error, credits are depleted,
  monthly spending cap]
unknown_model:
  [model_not_found, invalid model, unknown model, not a valid model, model not found, modelnotfound,
  model identifier is invalid, model is not supported, with on-demand throughput]
unsupported_account: [IneligibleTierError, ProjectIdRequiredError, no longer supported for Gemini Code Assist]

# These two are for a CLI that shows no status, and whose requests do not pass the gateway.
rate_limit: [rate limit, rate_limit, too many requests, resource_exhausted]
outage:
  [at capacity, overloaded, bad gateway, service unavailable, internal server error, stream disconnected,
  connection error, unable to connect, error sending request, fetch failed, request timed out,
  ECONNREFUSED, ECONNRESET, ENOTFOUND, ETIMEDOUT, EAI_AGAIN]
