"""The commands in the containers' files. scripts/test-guest and test-manifests try the rest."""

import os
import re
import signal
import subprocess

import pytest
import tensord
from harness import PATIENCE, PROGRAMS, SOURCE, TENSORD, run, running

GROUP = str(os.getegid())  # The group "tensord" exists only in the image.


@pytest.mark.parametrize("file", ["docker/compose.yaml", "kubernetes/sidecar/sidecar.yaml"])
def test_the_flags(file):
    (flags,) = re.findall(r"command: \[tensord, (.*)\]", (SOURCE / "deploy" / file).read_text())
    run(TENSORD, "--check", *(GROUP if word == "tensord" else word for word in flags.split(", ")))


def test_the_daemonsets_configuration():
    text = (SOURCE / "deploy/kubernetes/daemonset/tensord.toml").read_text()
    run(TENSORD, "--check", "--config", "/dev/stdin", input=text.replace('"tensord"', GROUP))


@pytest.mark.parametrize(
    ("file", "mount", "stop_timeout"),
    [
        ("docker/compose.yaml", '"data:{}"', "stop_grace_period: 2m"),
        ("kubernetes/daemonset/daemonset.yaml", "data, mountPath: {} ", "PeriodSeconds: 120"),
        ("kubernetes/sidecar/sidecar.yaml", "data, mountPath: {} ", "PeriodSeconds: 120"),
    ],
)
def test_the_images_data_folder_is_a_volume_with_time_to_write_to_it(file, mount, stop_timeout):
    image = (SOURCE / "deploy/docker/Dockerfile").read_text()
    (folder,) = re.findall(r"^ENV STATE_DIRECTORY=(.*)", image, re.M)
    assert f"-o tensord -g tensord -m 0700 {folder}\n" in image
    text = (SOURCE / "deploy" / file).read_text()
    assert mount.format(folder) in text
    assert stop_timeout in text


def test_a_container_that_cannot_use_that_folder_still_serves(launch, token_file):
    folder = token_file / "beneath-a-file"
    daemon = launch(env={"STATE_DIRECTORY": str(folder)})
    daemon.store.publish("run", {}, keep=2)
    with pytest.raises(tensord.Error, match="cannot use the data folder"):
        daemon.store.publish("run", {}, persist=True)


def workers_command(file):
    text = (SOURCE / "deploy" / file).read_text()
    flags, _, script = re.search(r"- sh\n +- (\S+)\n( +)- \|\n((?:\2 .*\n)+)", text).groups()
    return "sh", flags, script.replace("sleep 1", "sleep 0.01")


def workers_environment(daemon):
    return {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "TENSORD_SOCKET": daemon.socket}


def test_a_pods_worker_handles_sigterm(daemon):
    """As a container's first process it would ignore it, and a sidecar stops only after it."""
    command = workers_command("kubernetes/workload/deployment.yaml")
    with running(*command, env=workers_environment(daemon), stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == "[1]\n"
        worker.terminate()
        assert worker.wait(PATIENCE) == 0


@pytest.mark.parametrize("file", ["docker/compose.yaml", "kubernetes/workload/deployment.yaml"])
def test_a_worker_goes_on_after_a_call_has_failed(daemon, file):
    with subprocess.Popen(
        ["timeout", str(PATIENCE), *workers_command(file)],
        env=workers_environment(daemon),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as worker:
        try:
            assert "[1]\n" in worker.stdout
            daemon.store.shutdown(
                purge=True
            )  # After that, a call does not wait for the next daemon.
            daemon.process.wait(PATIENCE)
            assert any(line.startswith("tensorctl: ") for line in worker.stdout)
            daemon.start()
            assert "[1]\n" in worker.stdout
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
