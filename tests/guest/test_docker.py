"""The image and the Compose example under a Docker engine."""

import json
from pathlib import Path

import pytest
from guest import attempt, create, persist, sh, wait_until

COMPOSE = "/guest/docker-compose -f /guest/deploy/docker/compose.yaml"


@pytest.fixture(scope="module", autouse=True)
def image():
    sh("systemctl start docker && docker load --input /guest/image.tar")
    yield
    attempt("docker ps --all --quiet | xargs -r docker rm --force; systemctl stop docker")


def inspect(container):
    return json.loads(sh(f"docker inspect {container}"))[0]


def test_the_image_obeys_its_limit_and_admits_only_its_group():
    sh("""docker run --detach --name daemon --network none --memory 400m --shm-size 1g \
        --volume socket:/run/tensord tensord""")
    wait_until(lambda: inspect("daemon")["State"]["Health"]["Status"] == "healthy")
    assert sh(f"stat -c %u /proc/{inspect('daemon')['State']['Pid']}") == "7411"
    assert "300.0 MiB" in sh("docker exec daemon tensorctl status")

    worker = "docker run --rm --network none --volume socket:/run/tensord:ro --user 10001"
    create("x", 7, f"{worker}:7411 tensord tensorctl")
    assert sh("docker exec daemon tensorctl cat x") == "[7]"
    assert "ermission denied" in attempt(f"{worker}:10001 tensord tensorctl ls").stderr
    sh("docker stop daemon")
    assert inspect("daemon")["State"]["ExitCode"] == 0


def start(options):
    """A new container in which the daemon serves, and the command for its tensorctl."""
    sh("mkdir -p /srv/models")
    container = sh(f"docker run --detach --network none --volume /srv/models:/srv/models {options}")
    wait_until(lambda: attempt(f"docker exec {container} tensorctl status").returncode == 0)
    return container, f"docker exec {container} tensorctl"


def test_a_bundle_that_persists_outlasts_the_container():
    options = "--read-only --tmpfs /run/tensord:uid=7411 --volume data:/var/lib/tensord tensord"
    container, tensorctl = start(options)
    persist("run", b"\4\5", tensorctl)
    sh(f"docker stop {container} && docker rm {container}")
    _, tensorctl = start(options)
    assert sh(f"{tensorctl} cat run:w") == "[4, 5]"


def test_another_user_without_a_data_volume_has_all_but_the_disk():
    _, tensorctl = start("--read-only --user 1234 --tmpfs /run/tensord:uid=1234 tensord tensord")
    create("x", 7, tensorctl)
    with pytest.raises(AssertionError, match="cannot use the data folder"):
        persist("run", b"\4\5", tensorctl)


@pytest.mark.skipif(not Path("/guest/docker-compose").exists(), reason="Compose needs micromamba")
def test_the_compose_examples_workers_ride_through():
    def counts(worker):
        return [
            json.loads(line)[0]
            for line in sh(f"docker logs {worker}").splitlines()
            if line[0] == "["
        ]

    def both_count_on():
        before = {worker: len(counts(worker)) for worker in workers}
        wait_until(lambda: all(len(counts(worker)) > before[worker] + 1 for worker in workers))

    sh(f"{COMPOSE} up --detach --no-build")
    workers = sh(f"{COMPOSE} ps --quiet worker").split()
    assert len(workers) == 2
    both_count_on()
    daemon = inspect("tensord-tensord-1")
    assert daemon["Config"]["StopTimeout"] == 120
    assert sh("stat -c '%a %u' /var/lib/docker/volumes/tensord_data/_data") == "700 7411"

    sh(f"{COMPOSE} up --detach --no-build --no-deps --force-recreate tensord")
    both_count_on()
    sh(f"kill -9 {inspect('tensord-tensord-1')['State']['Pid']}")
    both_count_on()
    # For longer than a client waits.
    sh(f"{COMPOSE} stop tensord")
    wait_until(lambda: all(attempt(f"docker logs {worker}").stderr for worker in workers))
    sh(f"{COMPOSE} up --detach --no-build --no-deps tensord")
    both_count_on()

    for worker in workers:
        assert inspect(worker)["RestartCount"] == 0
        seen = counts(worker)
        assert seen == sorted(set(seen))
    sh(f"{COMPOSE} down --volumes && rm -r /dev/shm/tensord-compose")
