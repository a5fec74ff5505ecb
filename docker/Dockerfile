# From the repository's root:
#   docker build -f docker/Dockerfile --target server -t fedx-server .
#   docker build -f docker/Dockerfile --target client -t fedx-client .
# For CUDA, add --build-arg TORCH=cu130, or another value of uv's --torch-backend.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS for-amd64
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 VIRTUAL_ENV=/opt/fedx
RUN pip install --no-cache-dir 'uv==0.14.*' && uv venv /opt/fedx

FROM rust:1-slim-trixie AS rust

# constriction publishes neither a wheel for this platform nor a source archive.
FROM for-amd64 AS for-arm64
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV PATH=/usr/local/cargo/bin:$PATH RUSTUP_HOME=/usr/local/rustup
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc git libc6-dev \
    && MATURIN_PEP517_ARGS='--features pybindings' \
        uv pip install 'constriction @ git+https://github.com/bamler-lab/constriction@v0.5.0'

FROM for-${TARGETARCH} AS client-packages
ARG TORCH=cpu
ENV UV_TORCH_BACKEND=${TORCH}
WORKDIR /source
COPY . .
RUN uv pip install '.[imagery]'

FROM client-packages AS server-packages
RUN uv pip install '.[ig,imagery,report]'

FROM ${BASE} AS common
RUN useradd --uid 1000 --no-create-home fedx && install -d -o fedx -g fedx -m 700 /fedx
# The home, and so each cache, is in the mounted folder. torch asks for USER under an unknown id.
ENV PATH=/opt/fedx/bin:$PATH HOME=/fedx/state USER=fedx
ENV FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
WORKDIR /fedx
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["fedx", "deploy", "health"]
CMD ["fedx", "deploy", "start", "--data", "/data"]

FROM common AS server
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*
COPY --from=server-packages /opt/fedx /opt/fedx
USER 1000:1000
EXPOSE 8443

FROM common AS client
COPY --from=client-packages /opt/fedx /opt/fedx
USER 1000:1000
