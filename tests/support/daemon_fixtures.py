import subprocess

import pytest
from harness import Daemon


@pytest.fixture
def launch():
    """Starts daemons, and purges them after the test."""
    daemons = []

    def launch(*flags, **options):
        daemons.append(Daemon(*flags, **options))
        daemons[-1].start()
        return daemons[-1]

    yield launch
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def daemon(launch):
    return launch("--memory-limit", "1GiB")


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "token"
    path.write_text("open-sesame\n")
    return path


@pytest.fixture(scope="session")
def certify(tmp_path_factory):
    """Makes a self-signed certificate for a name, and returns it and its key."""

    def certify(name="IP:127.0.0.1"):
        folder = tmp_path_factory.mktemp("tls")
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN=test -addext subjectAltName={name} -out cert.pem -keyout key.pem"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        return folder / "cert.pem", folder / "key.pem"

    return certify
