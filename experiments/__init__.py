"""Built on the four modules: the `tadet` command, or `python -m experiments` in a checkout."""

import os

# onnxruntime sends telemetry to Microsoft unless this is set before its first import. Setting it
# here precedes every import by the toolkit, including indirect ones through other libraries.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
