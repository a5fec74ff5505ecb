"""Size limits of input data. docs/data.md states them."""

from fedx_flower.errors import FedXError

MAX_TILE_BYTES = 400 * 2**20
"""A tile of `decode.MAX_VALUES` float64 values fits."""
MAX_BANDS = 4096
MAX_CLASSES = 10_000
MAX_TABLE_BYTES = 128 * 2**20
MAX_TABLE_ROWS = 2_000_000
MAX_TABLE_CELLS = 32_000_000
MAX_LABEL_MATRIX_CELLS = 1_000_000_000
MAX_SPLIT_LIST_BYTES = 32 * 2**20
MAX_PARQUET_UNCOMPRESSED_BYTES = 512 * 2**20
MAX_LMDB_VALUE_BYTES = 16 * 2**20
MAX_LABEL_JSON_BYTES = 2**20
MAX_SCHEMA_CHARACTERS = 4 * 2**20


class LimitError(FedXError):
    """An input exceeds a size limit."""


def check_limit(subject: object, count: int, limit: int, unit: str = "bytes") -> None:
    if count > limit:
        raise LimitError(
            f"{subject} is too large: it has {count:,} {unit}, and the limit is {limit:,}."
        )
