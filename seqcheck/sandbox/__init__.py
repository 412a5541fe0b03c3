"""Runs a command so that it changes none of the user's files and publishes nothing.

`sandbox.py` puts the parts together. Files are protected by `view.py`, a private view in which
every change succeeds and none lasts, or else by `writes.py`, which refuses each change. The network
is reached through `gateway.py`, which passes only downloads on. `system_calls.py` holds the command
to both, whatever language it is written in.
"""
