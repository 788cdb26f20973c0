# A daemon, and workers that share nothing with it but the socket's volume.
#   docker compose -f deploy/docker/compose.yaml up --build
#
# The tensors are in a folder of the host's /dev/shm, so they outlast the daemon's container:
#   docker compose -f deploy/docker/compose.yaml up --detach --no-deps --force-recreate tensord
#
# Bundles that persist are in the volume "data", which outlasts a reboot. `down --volumes` deletes it.
name: tensord

x-image: &image
  image: tensord
  pull_policy: never

x-memory: &memory ${TENSORD_SHM_FOLDER:-/dev/shm/tensord-compose}:/dev/shm

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  network_mode: none

services:
  # Docker makes a missing folder for root alone, so after the host's boot `up` must run again.
  prepare:
    <<: *image
    build: { context: ../.., dockerfile: deploy/docker/Dockerfile }
    user: root
    command: [chown, "tensord:tensord", /dev/shm]
    network_mode: none
    volumes: [*memory]

  tensord:
    <<: [*image, *confined]
    command: [tensord, --group, tensord, --memory-limit, 1GiB]
    restart: on-failure
    stop_grace_period: 2m # It first finishes its writes to disk. Raise this with the memory limit.
    depends_on:
      prepare: { condition: service_completed_successfully }
    volumes: [*memory, "socket:/run/tensord", "data:/var/lib/tensord"]

  # Any image and any user will do, given the volume and the group.
  worker:
    <<: [*image, *confined]
    user: "10001:10001"
    group_add: ["7411"]
    init: true
    healthcheck: { disable: true }
    command:
      - sh
      - -c
      - |
        # A call waits for a daemon that is being replaced. If that takes too long, try again.
        while true; do
          tensorctl create counter --shape 1 --dtype int64 --exist-ok &&
            tensorctl op counter add_ 1 && tensorctl cat counter
          sleep 1
        done
    restart: on-failure
    deploy: { replicas: 2 }
    depends_on:
      tensord: { condition: service_healthy }
    volumes: ["socket:/run/tensord:ro"]

volumes:
  socket:
  data:
