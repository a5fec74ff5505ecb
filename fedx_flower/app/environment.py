"""The environment variables that a run sets."""

import os

KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""For new processes. glibc otherwise hands each large activation back to the kernel, every step."""


def turn_off_telemetry() -> None:
    """Keep Flower and the Hugging Face hub from reporting home. Call this before importing them."""
    os.environ.update(
        FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", HF_HUB_DISABLE_TELEMETRY="1"
    )
    # Without a token, the hub's client logs the server's advice to get one as a warning.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
