"""The ServerApp that `flwr run` loads."""

from flwr.serverapp import ServerApp

from fedx_flower.app.server import serve

app = ServerApp()
app.main()(serve)
