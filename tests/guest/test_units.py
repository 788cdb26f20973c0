"""The units under a live systemd."""

from pathlib import Path

from guest import (
    as_user,
    attempt,
    client,
    create,
    persist,
    sh,
    show,
    status,
    wait_until,
    write_safetensors,
)


def test_it_starts_confined_and_ready(service):
    pid = status()["pid"]
    assert show("tensord", "MainPID") == str(pid)
    assert sh(f"stat -c %U /proc/{pid}") == "tensord"
    assert "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()
    assert sh("stat -c '%a %G' /run/tensord/tensord.sock") == "660 tensord"


def test_tensors_outlast_a_kill_a_restart_and_a_stop(service):
    create("counter", 0)
    with client("today") as attached:
        attached.do("lock counter")
        for command in ("kill -s KILL tensord", "restart tensord", "stop tensord"):
            daemon = show("tensord", "MainPID")
            sh(f"systemctl {command}")
            if command == "stop tensord":
                assert show("tensord", "Result") == "success"
                sh("systemctl start tensord")
            wait_until(lambda: attempt("tensorctl status").returncode == 0)
            assert show("tensord", "MainPID") != daemon
            attached.do("add counter")
        attached.do("unlock counter")
    assert sh("tensorctl cat counter") == "[3]"


def test_a_bundle_that_persists_outlasts_a_purge(service):
    assert sh("stat -c '%a %U' /var/lib/tensord") == "700 tensord"
    create("x", 1)
    persist("run", b"\4\5")
    sh("tensorctl shutdown --purge && systemctl restart tensord")
    assert (status()["tensor_count"], sh("tensorctl cat run:w")) == (0, "[4, 5]")


def test_another_data_folder_needs_the_sandboxs_leave(package):
    drop_in = Path("/run/systemd/system.control/tensord.service.d/data.conf")
    sh("install -d -o tensord -g tensord -m 0700 /srv/tensord")
    sh("""echo 'data_dir = "/srv/tensord"' >>/etc/tensord/tensord.toml""")
    sh("systemctl start tensord; sed -i '$d' /etc/tensord/tensord.toml")
    persist("run", b"\4\5")
    assert "Read-only file system" in attempt("tensorctl flush run").stderr

    drop_in.parent.mkdir(parents=True)
    drop_in.write_text("[Service]\nReadWritePaths=/srv/tensord\n")
    sh("""echo 'data_dir = "/srv/tensord"' >>/etc/tensord/tensord.toml""")
    sh("systemctl daemon-reload; systemctl restart tensord; sed -i '$d' /etc/tensord/tensord.toml")
    sh("tensorctl flush run && rm /srv/tensord/run-*.bundle")


def test_the_watchdog_replaces_a_frozen_daemon(service):
    create("x", 7)
    sh("systemctl kill -s STOP tensord")
    wait_until(
        lambda: (show("tensord", "NRestarts"), show("tensord", "SubState")) == ("1", "running")
    )
    assert "Watchdog timeout" in sh("journalctl -u tensord")
    assert sh("tensorctl cat x") == "[7]"


def test_a_tenant_has_a_store_of_its_own(service):
    sh("systemd-sysusers --inline 'u tensord-acme -' && useradd -G tensord-acme tenant")
    sh("echo 'colour = 1' >/etc/tensord/acme.toml")
    assert attempt("systemctl start tensord@acme").returncode != 0
    assert (show("tensord@acme", "SubState"), show("tensord@acme", "NRestarts")) == ("failed", "0")

    sh("cp /etc/tensord/tensord.toml /etc/tensord/acme.toml && systemctl start tensord@acme")
    sh("rm /etc/tensord/acme.toml")
    acme = "tensorctl --socket /run/tensord-acme/tensord.sock"
    create("x", 1)
    create("x", 2, f"{as_user('tenant')} {acme}")
    assert (sh("tensorctl cat x"), sh(f"{acme} cat x")) == ("[1]", "[2]")
    assert attempt(f"{as_user('tensord')} {acme} ls").returncode == 1

    persist("run", b"\4\5", acme)
    sh(f"{acme} flush run && ls /var/lib/tensord-acme/run-*.bundle")
    for user in ("tensord", "tenant"):
        assert "denied" in attempt(f"{as_user(user)} ls /var/lib/tensord-acme").stderr


def test_the_preload_unit_starts_the_daemon_and_loads_once(package):
    write_safetensors("/srv/models/model.safetensors")
    sh("cp /usr/share/doc/tensord/examples/tensord-preload.service /etc/systemd/system")
    sh("systemctl daemon-reload && systemctl start tensord-preload")
    assert sh("tensorctl cat model:w") == "[1, 2, 3]"
    sh("tensorctl op model:w add_ 1 && systemctl restart tensord")
    assert sh("tensorctl cat model:w") == "[2, 3, 4]"
