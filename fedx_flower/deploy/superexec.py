"""`flower-superexec`, with task tokens kept off command lines, which every local user can read.

A task token authorizes its holder to read and send the messages of a run.
"""

import subprocess
import tempfile
from typing import Any


class _TokenFilePopen(subprocess.Popen[bytes]):
    """Replace `--token TOKEN` with `--token-file`, and pass an unnamed file as standard input."""

    def __init__(self, args: Any, **options: Any) -> None:
        if "--token" not in args:
            super().__init__(args, **options)
            return
        args, index = list(args), args.index("--token")
        with tempfile.TemporaryFile("w") as token_file:
            print(args[index + 1], file=token_file, flush=True)
            args[index : index + 2] = "--token-file", "/dev/stdin"
            super().__init__(args, stdin=token_file, **options)


if __name__ == "__main__":
    vars(subprocess)["Popen"] = _TokenFilePopen

    from flwr.supercore.cli import flower_superexec

    flower_superexec()
