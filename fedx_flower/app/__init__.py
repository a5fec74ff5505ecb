"""The Flower app: settings, the ServerApp and ClientApp, and the run folder."""
