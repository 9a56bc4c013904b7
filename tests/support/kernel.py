"""Runs a notebook in a real kernel: python -m tests.support.kernel NOTEBOOK OUTPUT [PARAMETERS]."""

import os
import signal
import sys

import nbformat
from nbclient import NotebookClient
from tensorboard import manager

source, output, *parameters = sys.argv[1:]
notebook = nbformat.read(source, 4)
for cell in notebook.cells:
    tags = cell.metadata.get("tags", ())
    cell.source = "" if "install" in tags else cell.source
    cell.source += "".join(f"\n{line}" for line in parameters if "parameters" in tags)
folder = os.path.dirname(output)
os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
try:
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": folder}}).execute()
finally:
    nbformat.write(notebook, output)
    for server in manager.get_all():  # The test has given this process a TMPDIR of its own.
        if os.path.samefile(os.environ["TMPDIR"], folder) and os.path.exists(f"/proc/{server.pid}"):
            os.kill(server.pid, signal.SIGTERM)
print("{}")
