import json

from harness import SOURCE, TENSORD, run, tool


def test_workers_share_only_the_sockets_volume():
    config = run(
        tool("docker-compose"),
        "-f",
        SOURCE / "deploy/docker/compose.yaml",
        "config",
        "--format",
        "json",
    )
    assert config.stderr == ""
    services = json.loads(config.stdout)["services"]

    def mounts(name):
        return {volume["target"]: volume["type"] for volume in services[name]["volumes"]}

    assert mounts("worker") == {"/run/tensord": "volume"}
    assert mounts("tensord") == {"/run/tensord": "volume", "/dev/shm": "bind"}
    assert not any("ipc" in service or "pid" in service for service in services.values())
    run(
        TENSORD,
        "--check",
        *("0" if word == "tensord" else word for word in services["tensord"]["command"][1:]),
    )
