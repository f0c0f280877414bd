"""The address that opens the dashboard."""

from urllib.parse import urljoin

from coral_mcp.store.store import Store

PATH = "/dashboard"


def link(store: Store, server: str | None = None) -> str:
    """The token is in the fragment, which a browser sends to no server, proxy or log."""
    return urljoin(server or store.settings.url or "", f"{PATH}/#token={store.settings.operator_token}")
