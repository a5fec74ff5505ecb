"""The ClientApp of a deployed site."""

from logging import ERROR
from pathlib import Path

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.common.logger import log
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto

from fedx_flower.app.client import make_client_app
from fedx_flower.deploy.folders import write_private
from fedx_flower.deploy.plan import RELEASE, Plan
from fedx_flower.errors import FedXError


def _guard(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Keep a failure's text at the site: it may name files and their labels."""
    if (theirs := Plan.of(context.run_config).release) != RELEASE:
        reason = f"The site has fedx-flower {RELEASE}, and the server has {theirs}."
    else:
        try:
            return call_next(message, context)
        except Exception as error:
            unexpected = None if isinstance(error, FedXError) else error
            log(ERROR, "This site cannot train: %s", error, exc_info=unexpected)
            reason = f"The site could not train ({type(error).__name__}). Its own log says why."
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _remember(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Keep the model and the error feedback in a file.

    The SuperNode would lose them in a restart. Worse, a ClientApp has only 5 s to hand them back
    to it, and one that takes longer is taken to have crashed on the next message.
    """
    if message.metadata.message_type != MessageType.TRAIN:
        return call_next(message, context)
    file = Path(str(context.node_config["state-path"]), f"client-{context.series_id}.pb")
    for old in set(file.parent.glob("client-*.pb")) - {file}:
        old.unlink()
    try:
        if file.exists():
            context.state = recorddict_from_proto(RecordDictProto.FromString(file.read_bytes()))
        reply = call_next(message, context)
        # Protobuf reads messages that follow each other as one. All at once takes more memory.
        parts = (RecordDict({name: context.state.pop(name)}) for name in list(context.state))
        write_private(file, b"".join(recorddict_to_proto(p).SerializeToString() for p in parts))
        return reply
    finally:
        context.state = RecordDict()


app = make_client_app(
    lambda context: Plan.of(context.run_config).checked_settings(), [_guard, _remember]
)
