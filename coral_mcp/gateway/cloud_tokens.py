"""A program that prints a cloud's current credentials as JSON, as the vendor's own library finds them.

It runs as a child process, because those libraries read the process's environment, block, and log. The user's settings
may come from a CLI's files, and a new process also sees a login that was renewed during the run.
"""

import json
import logging
import re
import sys
from datetime import UTC
from typing import Any

# In these errors botocore and google-auth quote what the user's own program printed, which can hold secrets.
_PROGRAM_FAILED = re.compile(r"credentials from custom-process|Executable exited with")


def _aws(profile: str) -> dict[str, Any]:
    import botocore.session

    found = botocore.session.Session(profile=profile or None).get_credentials()
    if found is None:
        raise LookupError("botocore found no credentials")
    frozen = found.get_frozen_credentials()
    expiry = getattr(found, "_expiry_time", None)  # botocore has no public name for it.
    keys = {"access_key": frozen.access_key, "secret_key": frozen.secret_key, "token": frozen.token or ""}
    return keys | {"expires": expiry and expiry.timestamp()}


def _google(scope: str) -> dict[str, Any]:
    import google.auth
    from google.auth.transport.requests import Request

    found: Any = google.auth.default(scopes=[scope or "https://www.googleapis.com/auth/cloud-platform"])[0]
    found.refresh(Request())
    expires = found.expiry and found.expiry.replace(tzinfo=UTC).timestamp()
    return {"token": found.token, "expires": expires, "quota_project": found.quota_project_id or ""}


def _azure(scope: str) -> dict[str, Any]:
    from azure.identity import DefaultAzureCredential

    token = DefaultAzureCredential().get_token(scope or "https://cognitiveservices.azure.com/.default")
    return {"token": token.token, "expires": token.expires_on}


def main(cloud: str, argument: str) -> None:
    logging.disable()
    try:
        found = {"aws": _aws, "google": _google, "azure": _azure}[cloud](argument)
    except Exception as error:  # noqa: BLE001  Each library has errors of its own, and lets others through.
        found = {"error": str(error) or type(error).__name__}
        if _PROGRAM_FAILED.search(found["error"]):
            found = {"error": "the program that supplies them failed. Run it in a shell to see why"}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
