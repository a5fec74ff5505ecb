# Link the server's tiles to ./data. If user 1000 does not own this folder, put FEDX_USER=UID:GID in .env.
name: fedx-@mark-server
services:
  server:
    image: fedx-server
    pull_policy: never
    user: "${FEDX_USER:-1000:1000}"
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: { driver: local }
    ports: ["@port:@port"] # the proxy. Control stays on the container's loopback
    volumes:
      - .:/fedx
      - { type: bind, source: ./data, target: /data, read_only: true }
