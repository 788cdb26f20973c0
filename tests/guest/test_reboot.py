"""run.sh reboots between these two."""

import json
from pathlib import Path

from guest import create, persist, sh, show, write_safetensors


def test_before_the_reboot(service):
    write_safetensors("/srv/models/model.safetensors")
    sh("cp /usr/share/doc/tensord/examples/tensord-preload.service /etc/systemd/system")
    sh("systemctl enable tensord tensord-preload")
    create("x", 1)
    Path("/guest/rebooting").write_text(str(persist("run", b"\4\5")))


def test_after_the_reboot():
    assert show("tensord", "ActiveState") == "active"
    assert sh("tensorctl cat model:w") == "[1, 2, 3]"
    create("x", 1)  # The name is free again.
    (entry,) = json.loads(sh("tensorctl --json ls run"))
    assert entry["only_on_disk"]
    assert entry["disk_version"] == int(Path("/guest/rebooting").read_text())
    assert sh("tensorctl cat run:w") == "[4, 5]"
