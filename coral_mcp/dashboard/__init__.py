"""The web dashboard and the HTML report. Both read through `run.views`, and the dashboard steers through `Run`.

Start at `app.py`, which has the routes and handles the forms. `pages.py` renders `templates/` on the server, and
`static/app.js` shows the result and fetches it again when `updates.py` reports a change. `report.py` writes the report,
and `rendering.py` has the helpers that it shares with the pages.
"""
