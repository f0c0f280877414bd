"""Runs spawned agents: starts each one's CLI in a sandbox, watches it, and restarts it until the run ends.

Start in `supervisor`, which keeps one `AgentRunner` (`runner`) for each agent. A runner opens an `AgentSandbox`
(`sandbox`) and runs one `Turn` (`turn`) after another in it. A turn ends when the CLI exits or one of the `watchdogs`
interrupts it. `status` then decides whether to carry on, back off or park the agent.

`brands` and `population` read what the operator asked for, and `images` prepares it. `context` is all that this
package needs from the run.
"""
