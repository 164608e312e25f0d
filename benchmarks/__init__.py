"""Times jdnn beside its peers: `python -m benchmarks --help`."""

import os

# These two peers report their use over the network unless told not to before they are imported.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
