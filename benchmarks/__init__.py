"""FedX beside its rivals and controls. docs/benchmarks.md has the commands and the results."""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")  # read at import
