# In this folder:
#   docker compose run --rm tfstream keygen /keys/daemon
#   docker compose run --rm tfstream keygen /keys/client --daemon /keys/daemon.pub
#   docker compose up --detach
#   docker compose cp tfstream:/keys/client.key .
# After a change to container/tfstream.yaml: docker compose exec tfstream tfstream-reload
services:
  tfstream:
    build:
      context: ..
      dockerfile: deploy/Containerfile
    restart: unless-stopped
    ports:
      - "7450:7450"
      - "7451:7451"
      - "127.0.0.1:7452:7452" # metrics take no key
    volumes:
      - data:/data
      - keys:/keys
      - cache:/cache
      - ./container:/etc/tfstream:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536
      core: 0 # a core dump would hold samples and keys
    logging:
      driver: local # which rotates its files, unlike the default
    stop_grace_period: 5m30s # with an archive, a stop uploads for up to 5 minutes

volumes:
  data:
  keys:
  cache:
