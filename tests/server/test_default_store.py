"""Which store a client gets when it names none: the system's, or its user's own.

Each test has a machine of its own: namespaces with an empty /tmp, /run and /dev/shm.
"""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import MIB, PATIENCE, PROGRAMS, eventually, run, running

USER, GROUP = 54321, 54322
OWN = f"/tmp/tensord-{USER}/tensord.sock"
RUNTIME = f"/run/user/{USER}"
SYSTEM = "/run/tensord/tensord.sock"
LOGIN = {"XDG_RUNTIME_DIR": RUNTIME}

# The programs, and a wheel's libraries, are mounted where any user can reach them. All processes
# end with the last `cat`.
BOOT = f"""
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/product/bin /run/product/lib /run/tensord.libs /run/user
mount --bind "$0" /run/product/bin
mount --bind "$0/../lib" /run/product/lib
[ ! -d "$0/../../tensord.libs" ] || mount --bind "$0/../../tensord.libs" /run/tensord.libs
mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /dev/shm
echo trainer:x:{USER}:{USER}::/:/bin/sh >/run/passwd
echo tensors:x:{GROUP}: >/run/group
mount --bind /run/passwd /etc/passwd
mount --bind /run/group /etc/group
echo
exec cat
"""


class Machine:
    def __init__(self, pid):
        self.enter = ["nsenter", f"--mount=/proc/{pid}/ns/mnt"]
        self.enter += [f"--pid=/proc/{pid}/ns/pid_for_children"]
        self.root = Path(f"/proc/{pid}/root")

    def path(self, path):
        return self.root / path.lstrip("/")

    def command(self, *words, user=USER, groups=(), env=None):
        identity = [f"--reuid={user}", f"--regid={user}"]
        identity += [f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"]
        variables = {"PATH": "/run/product/bin:/usr/bin:/bin", "TENSORD_DAEMON": "tensord"}
        variables |= {"LD_LIBRARY_PATH": "/run/product/lib"} | (env or {})
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*self.enter, "setpriv", *identity, "env", "-i", *settings, *words]

    def run(self, line, status=0, **who):
        result = run(*self.command("sh", "-ec", line, **who), status=status)
        return (result.stderr if status else result.stdout).strip()

    def pid(self, **who):
        return json.loads(self.run("tensorctl --json status", **who))["pid"]

    def end(self, pid, signal):
        self.run(f"kill -{signal} {pid}")
        status = self.path(f"/proc/{pid}/status")
        eventually(lambda: re.search(r"(?s)State:\tZ.*Threads:\t1\n", status.read_text()))

    def make_folder(self, path, owner=USER, group=USER, mode=0o700):
        self.path(path).mkdir()
        os.chown(self.path(path), owner, group)
        self.path(path).chmod(mode)

    def log_in(self):
        self.make_folder(RUNTIME)

    def log_out(self, removes_ipc=True):
        """What logind does."""
        shutil.rmtree(self.path(RUNTIME))
        for path in self.path("/dev/shm").iterdir() if removes_ipc else ():
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()

    def make_store_in(self, runtime, value):
        """As earlier releases did for a login."""
        socket = f"{runtime}/tensord/tensord.sock"
        self.run(f"tensord --detach --socket {socket} >/dev/null")
        self.run(f"tensorctl --socket {socket} create x --shape 1 --fill {value}")


@pytest.fixture
def machine():
    command = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
    command += ["sh", "-ec", BOOT, PROGRAMS]
    with running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as init:
        if not init.stdout.readline():
            pytest.skip("needs the right to unshare and mount")
        yield Machine(init.pid)
        init.stdin.close()
        init.wait(PATIENCE)


def start_system_daemon(machine, flags=f"--group {GROUP}"):
    machine.run(f"tensord --detach --socket {SYSTEM} {flags} >/dev/null", user=0)
    machine.run("tensorctl create shared --shape 1 --fill 7", user=0)


def test_a_user_outside_the_group_is_told_so_and_gets_no_other_store(machine):
    start_system_daemon(machine)
    for line in ("ls", "status", "shutdown --purge", f"--socket {SYSTEM} ls"):
        error = machine.run(f"tensorctl {line}", status=1)
        assert '"/run/tensord" admits only the group "tensors"' in error
        assert "usermod -aG tensors trainer" in error
    machine.path("/run/group").write_text(f"tensors:x:{GROUP}:trainer\n")
    assert "was started without it; log in again" in machine.run("tensorctl ls", status=1)
    assert f"--group-add {GROUP}" in machine.run("tensorctl ls", status=1, user=USER + 9)
    machine.path("/run/tensord").chmod(0o755)
    assert f'"{SYSTEM}" admits only the group' in machine.run("tensorctl ls", status=1)
    assert "Permission denied" in machine.run("tensord", status=1)
    assert machine.run("tensorctl cat shared", groups=[GROUP]) == "[7.0]"
    assert list(machine.path("/tmp").iterdir()) == []


def test_a_daemon_without_a_group_names_its_user(machine):
    start_system_daemon(machine, flags="")
    assert '"/run/tensord" admits only the user ' in machine.run("tensorctl ls", status=1)


def test_a_setgid_program_does_not_pass_over_the_variable(machine):
    machine.run(f"install -g {GROUP} -m 2755 /run/product/bin/tensord /run/setgid", user=0)
    error = machine.run("/run/setgid --check", status=2, env={"TENSORD_SOCKET": "/tmp/s"})
    assert "cannot use $TENSORD_SOCKET" in error


@pytest.mark.parametrize("sign", ["folder", "unit"])
def test_a_client_waits_for_a_system_daemon_that_is_yet_to_start(machine, sign):
    if sign == "folder":
        machine.make_folder("/run/tensord", 0, GROUP, 0o750)
    else:
        wants = "/etc/systemd/system/multi-user.target.wants"
        if not os.path.isdir("/etc/systemd"):
            pytest.skip("needs /etc/systemd to mount on")
        machine.run("mount -t tmpfs tmpfs /etc/systemd", user=0)
        machine.run(f"mkdir -p /run/systemd/system {wants}; touch {wants}/tensord.service", user=0)
    assert "systemctl start tensord" in machine.run("tensorctl status", status=1, groups=[GROUP])
    with running(*machine.command("tensorctl", "create", "early", "--shape", "1", user=0)) as early:
        eventually(lambda: "tensorctl" in machine.run("cat /proc/[0-9]*/comm || true", user=0))
        start_system_daemon(machine)
        assert early.wait(PATIENCE) == 0
    assert machine.run("tensorctl cat early", groups=[GROUP]) == "[0.0]"
    machine.run("tensorctl shutdown --purge", user=0)
    assert "no daemon answers" in machine.run("tensorctl ls", status=1, groups=[GROUP])
    assert list(machine.path("/tmp").iterdir()) == []


def test_racing_logins_and_cron_jobs_get_one_store(machine):
    machine.log_in()
    machine.make_folder("/run/other")
    line = "tensorctl create n --shape 1 --exist-ok; tensorctl op n add_ 1"
    with ThreadPoolExecutor(6) as pool:
        places = [LOGIN, {}, {"XDG_RUNTIME_DIR": "/run/other"}] * 2
        list(pool.map(lambda env: machine.run(line, env=env), places))
    assert machine.run(f"tensorctl --socket {OWN} cat n") == "[6.0]"


def test_a_users_daemon_is_restarted_unless_it_was_told_to_stop(machine):
    machine.run("tensorctl create x --shape 1 --fill 3")
    machine.end(machine.pid(), "KILL")
    assert machine.run(f"tensorctl --socket {OWN} cat x") == "[3.0]"
    for stop in (
        lambda: machine.run("tensorctl shutdown"),
        lambda: machine.end(machine.pid(), "TERM"),
    ):
        stop()
        machine.run(f"timeout 0.5 tensorctl --socket {OWN} ls", status=124)
        assert machine.run("tensorctl cat x") == "[3.0]"
    pid = machine.pid()
    shutil.rmtree(machine.path(OWN).parent)
    machine.run("tensorctl ls")
    assert machine.pid() == pid


def test_the_store_outlasts_a_logout_and_then_its_daemon(machine):
    machine.log_in()
    machine.run("tensorctl create small --shape 1 --fill 3", env=LOGIN)
    machine.run(f"tensorctl create large --shape {MIB} --fill 4", env=LOGIN)
    pid = machine.pid()
    machine.log_out()
    read = "tensorctl cat small; tensorctl cat large --slice=-1:"
    assert machine.run(read).split() == ["[3.0]", "[4.0]"]
    machine.run("tensorctl op small add_ 2; tensorctl op large add_ 2")
    assert machine.pid() == pid
    machine.end(pid, "TERM")
    machine.log_in()
    assert machine.run(read, env=LOGIN).split() == ["[5.0]", "[6.0]"]
    machine.run("tensorctl shutdown --purge")
    assert list(machine.path("/dev/shm").iterdir()) == []


def test_a_store_in_the_runtime_folder_is_found_and_moves_once_that_is_gone(machine):
    machine.log_in()
    machine.make_store_in(RUNTIME, 3)
    for env in (LOGIN, {}):
        assert machine.run("tensorctl cat x", env=env) == "[3.0]"
        machine.run("tensorctl shutdown")
    machine.run("tensorctl ls")
    pid = machine.pid()
    machine.log_out(removes_ipc=False)
    assert "has lost its socket" in machine.run("tensorctl ls", status=1)
    machine.end(pid, "TERM")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(machine.run, ["tensorctl cat x"] * 4)) == {"[3.0]"}
    machine.log_in()
    assert machine.run("tensorctl cat x", env=LOGIN) == "[3.0]"
    machine.run("tensorctl shutdown --purge")
    assert list(machine.path("/dev/shm").iterdir()) == []


def test_of_two_earlier_stores_each_client_keeps_its_own_until_one_is_purged(machine):
    machine.run("tensorctl create x --shape 1 --fill 1")
    machine.log_in()
    machine.make_store_in(RUNTIME, 2)
    assert [machine.run("tensorctl cat x", env=env) for env in ({}, LOGIN)] == ["[1.0]", "[2.0]"]
    machine.run("tensorctl shutdown --purge", env=LOGIN)
    assert machine.run("tensorctl cat x", env=LOGIN) == "[1.0]"
    machine.make_store_in(RUNTIME, 3)  # A later one draws nobody away.
    assert machine.run("tensorctl cat x", env=LOGIN) == "[1.0]"


@pytest.mark.parametrize(("owner", "mode"), [(USER + 1, 0o700), (USER, 0o777)])
def test_a_folder_that_is_not_private_is_refused(machine, owner, mode):
    machine.make_folder(os.path.dirname(OWN), owner, owner, mode)
    for line in ("tensord", "tensorctl ls"):
        assert f"mode 0700 that uid {USER} owns" in machine.run(line, status=1)
    if owner != USER:  # Another user cannot keep a login from having a store.
        machine.log_in()
        machine.run("tensorctl create x --shape 1", env=LOGIN)
    assert list(machine.path(OWN).parent.iterdir()) == []


def test_a_daemon_keeps_none_of_its_first_clients_restrictions(machine):
    cpu = min(os.sched_getaffinity(0))
    machine.run(
        "echo 900 >/proc/self/oom_score_adj; ulimit -S -f 100; ulimit -S -t 1000; "
        f"taskset -c {cpu} chrt --batch 0 tensorctl create x --shape {MIB}"
    )

    def settings(pid):
        process = machine.path(f"/proc/{pid}")
        return [
            re.search(r"Cpus_allowed:.*", (process / "status").read_text())[0],
            re.findall(r"Max (?:cpu time|file size).*", (process / "limits").read_text()),
            int((process / "oom_score_adj").read_text()) == 900,
            (process / "stat").read_text().split()[40],  # The scheduling policy.
        ]

    assert settings(machine.pid()) == settings(1)


def test_a_users_own_daemon_has_a_data_folder_that_is_made_when_it_is_needed(machine):
    machine.make_folder("/tmp/home")
    home = {"env": {"HOME": "/tmp/home"}}
    folder = machine.path(f"/tmp/home/.local/state/tensord/{os.uname().nodename}")
    machine.path("/tmp/empty.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
    machine.run("tensorctl load plain /tmp/empty.safetensors", **home)
    assert list(machine.path("/tmp/home").iterdir()) == []
    machine.end(machine.pid(), "KILL")
    # Whoever starts it again, it keeps its folder.
    machine.run("tensorctl load run /tmp/empty.safetensors --persist; tensorctl flush run")
    assert (len(list(folder.iterdir())), folder.stat().st_mode & 0o777) == (1, 0o700)
    machine.run("tensorctl shutdown --purge")
    machine.run("tensorctl create x --shape 1", **home)
    assert [entry["name"] for entry in json.loads(machine.run("tensorctl --json ls"))] == [
        "run",
        "x",
    ]


def test_a_user_without_a_home_has_a_daemon_that_cannot_persist(machine):
    machine.path("/tmp/empty.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
    error = machine.run("tensorctl load run /tmp/empty.safetensors --persist", status=1)
    assert 'cannot use the data folder "/.local/state/tensord/' in error
    machine.run("tensorctl load run /tmp/empty.safetensors --keep 2")
