import pytest

pytest.register_assert_rewrite("guest")

from guest import attempt, sh  # noqa: E402


@pytest.fixture
def package():
    """Today's package is installed. Afterwards no unit of it runs, and its tensors are gone."""
    if attempt("test -e /guest/installed").returncode != 0:
        sh("dpkg --install /guest/today.deb && touch /guest/installed")
    yield
    attempt("""systemctl stop 'tensord*'; systemctl reset-failed
        rm -rf /dev/shm/tensord-* /run/tensord /run/tensord-*
        [ -e /guest/rebooting ] || rm -rf /var/lib/tensord /var/lib/tensord-*
        if [ -e /run/systemd/system.control ]; then systemctl revert tensord; fi
        rmdir /run/systemd/system.control""")


@pytest.fixture
def service(package):
    """The machine's daemon runs, with an empty store."""
    sh("systemctl start tensord")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.failed:
        report.sections.append(("journal", attempt("journalctl --lines 25 -o cat").stdout))
