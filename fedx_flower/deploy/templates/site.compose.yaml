# Link this site's tiles to ./data. If user 1000 does not own this folder, put FEDX_USER=UID:GID in .env.
name: fedx-@mark-site-@number
services:
  site:
    image: fedx-client
    pull_policy: never
    user: "${FEDX_USER:-1000:1000}"
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: { driver: local }
    # gpus: all # with an image built for CUDA
    volumes:
      - .:/fedx
      - { type: bind, source: ./data, target: /data, read_only: true }
