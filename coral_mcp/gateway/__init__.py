"""Everything that leaves an agent's sandbox for the outside: model requests, and connections to other hosts.

Before a run starts, `discovery` picks a provider (`providers`) from the user's settings (`cli_settings`) and finds its
`Credential`. The sandbox gets only a placeholder key.

To follow a model request, start in `client`. It has the request checked (`requests`), charged (`meter`, `prices`) and
authenticated (`credentials`), reads the usage from the reply (`replies`), and reports any failure (`faults`).
The `judge` uses the same client. All other connections go through `egress`, which consults the `allowlist`.
"""
