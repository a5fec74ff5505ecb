# A server and three sites on one computer, with synthetic scenes. From the repository's root:
#   docker compose -f docker/compose.yaml up --build --detach
#   docker compose -f docker/compose.yaml exec server fedx deploy run --set num-server-rounds=2
#   docker compose -f docker/compose.yaml down --volumes
name: fedx-demo

x-machine: &machine
  build: { context: .., dockerfile: docker/Dockerfile, target: client }
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    setup: { condition: service_completed_successfully }

services:
  setup:
    <<: *machine
    depends_on: {}
    command: [python, /demo.py]
    healthcheck: { disable: true }
    volumes: ["demo:/fedx", "./demo.py:/demo.py:ro"]

  # Each machine sees only its own keys and tiles.
  server:
    <<: *machine
    build: { context: .., dockerfile: docker/Dockerfile, target: server }
    volumes:
      - { type: volume, source: demo, target: /fedx, volume: { subpath: deployment/server, nocopy: true } }
      - { type: volume, source: demo, target: /data, volume: { subpath: tiles/server, nocopy: true }, read_only: true }
  north:
    <<: *machine
    volumes:
      - { type: volume, source: demo, target: /fedx, volume: { subpath: deployment/sites/north, nocopy: true } }
      - { type: volume, source: demo, target: /data, volume: { subpath: tiles/north, nocopy: true }, read_only: true }
  south:
    <<: *machine
    volumes:
      - { type: volume, source: demo, target: /fedx, volume: { subpath: deployment/sites/south, nocopy: true } }
      - { type: volume, source: demo, target: /data, volume: { subpath: tiles/south, nocopy: true }, read_only: true }
  east:
    <<: *machine
    volumes:
      - { type: volume, source: demo, target: /fedx, volume: { subpath: deployment/sites/east, nocopy: true } }
      - { type: volume, source: demo, target: /data, volume: { subpath: tiles/east, nocopy: true }, read_only: true }

volumes:
  demo:
