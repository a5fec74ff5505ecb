"""The ClientApp that `flwr run` loads."""

from fedx_flower.app.client import make_client_app, settings_of_run

app = make_client_app(settings_of_run)
