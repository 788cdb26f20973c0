"""The Debian package, with its manual and completion. scripts/test-image installs it for real."""

import os
import re
import shlex

import pytest
from harness import BUILD, TENSORCTL, TENSORD, run


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    (package,) = folder.glob("tensord_*.deb")
    run("dpkg-deb", "--raw-extract", package, folder / "root")
    return folder / "root"


def flags_of(*command):
    return set(re.findall(r"^  (?:-.,)?(--[a-z-]+)", run(*command, "--help").stdout, re.M))


def commands():
    return re.findall(
        r"^  ([a-z]+) ", run(TENSORCTL, "--help").stdout.split("Subcommands:")[1], re.M
    )


def test_it_has_what_an_operator_needs(root):
    for file in (
        "lib/systemd/system/tensord@.service",
        "lib/systemd/system/tensord-nvidia.service",
        "lib/sysusers.d/tensord.conf",
        "share/tensord/proto/tensord/v1/tensord.proto",
        "include/tensord/tensord.h",
    ):
        assert (root / "usr" / file).is_file()
    configuration = (root / "DEBIAN/conffiles").read_text().strip()
    assert (
        f"--config {configuration} "
        in (root / "usr/lib/systemd/system/tensord.service").read_text()
    )
    run(root / "usr/bin/tensord", "--check", "--config", root / configuration[1:])
    assert str(root) in run("ldd", root / "usr/bin/tensorctl").stdout
    assert re.search(r"Depends: .*libgrpc\+\+", (root / "DEBIAN/control").read_text())


def test_the_manual_has_every_command_and_flag(root):
    def page(name):
        result = run(
            "groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=200n", root / "usr/share/man" / name
        )
        assert result.stderr == ""
        return result.stdout

    assert set(re.findall(r"--[a-z-]+", page("man8/tensord.8"))) >= flags_of(TENSORD)
    manual = page("man1/tensorctl.1")
    assert len(commands()) > 10
    for command in commands():
        assert re.search(rf"^ +{command}\b", manual, re.M)
        assert set(re.findall(r"--[a-z-]+", manual)) >= flags_of(TENSORCTL, command)


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_completion(root, daemon, tmp_path, shell):
    def complete(line):
        words = shlex.join(line.split(" "))
        if shell == "bash":
            script = f"""source {root}/usr/share/bash-completion/completions/tensorctl
                set -- {words}; COMP_LINE={shlex.quote(line)} COMP_POINT={len(line)}
                _tensord_complete "$1" "${{!#}}"
                eval "printf '%s\\n' ${{COMPREPLY[*]}}" """
        else:  # With the editor's two functions replaced.
            script = f"""words=({words}); CURRENT=$#words PREFIX=$words[-1]; _files() {{ }}
                compadd() {{ print -rl -- ${{(M)offers:#$PREFIX*}} }}
                () {{ source {root}/usr/share/zsh/vendor-completions/_tensorctl }}"""
        env = {"PATH": f"{root}/usr/bin:{os.environ['PATH']}", "TENSORD_SOCKET": daemon.socket}
        return run(shell, "-c", script, env=env, cwd=tmp_path).stdout.splitlines()

    names = ["$(touch hit) `touch hit`", "weights"]
    for name in names:
        daemon.store.create(name, 1)
    assert complete("tensorctl ") == commands()
    assert complete("tensorctl pull --fo") == ["--follow"]
    assert complete("tensord --tls") == ["--tls-cert", "--tls-key"]
    assert complete("tensorctl --json info ") == names
    assert complete("tensorctl op weights addc") == ["addcdiv_", "addcmul_"]
    assert complete("tensorctl load --no") == ["--no-persist", "--no-evictable"]
    versions = [str(daemon.store.publish("run", {}, keep=2)) for _ in range(2)]
    for command in ("versions", "rollback", "flush"):
        assert complete(f"tensorctl {command} r") == ["run"]
    assert complete("tensorctl rollback run ") == versions
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("my", "my model's $HOME"),
        ("my\\ m", "my model's $HOME"),
        ("'my m", "my model's $HOME"),
        ('"two w', "two words"),
        ("runs/lr=0", "runs/lr=0.1/é"),
        ("runs/lr=", "runs/lr=0.1/é"),
        ("me@h", "me@host"),
    ],
)
def test_a_tab_in_bash_gives_the_name(root, daemon, tmp_path, typed, name):
    daemon.store.create(name, 1)
    env = {"PATH": f"{root}/usr/bin:{os.environ['PATH']}", "TENSORD_SOCKET": daemon.socket}
    env |= {"LC_ALL": "C.UTF-8", "HOME": tmp_path, "TERM": "dumb"}
    script = f"{root}/usr/share/bash-completion/completions/tensorctl"
    keys = f"tensorctl --socket={daemon.socket} rm {typed}\t\nexit\n"
    run("bash", "--rcfile", script, "-i", input=keys, env=env, cwd=tmp_path, start_new_session=True)
    assert name not in daemon.store
