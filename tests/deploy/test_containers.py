"""The daemon accepts what the containers' files give it. scripts/test-manifests checks the rest."""

import os
import re

import pytest
from harness import SOURCE, TENSORD, run

GROUP = str(os.getegid())  # The group "tensord" exists only in the image.


@pytest.mark.parametrize("file", ["docker/compose.yaml", "kubernetes/sidecar/sidecar.yaml"])
def test_the_flags(file):
    (flags,) = re.findall(r"command: \[tensord, (.*)\]", (SOURCE / "deploy" / file).read_text())
    run(TENSORD, "--check", *(GROUP if word == "tensord" else word for word in flags.split(", ")))


def test_the_daemonsets_configuration():
    text = (SOURCE / "deploy/kubernetes/daemonset/tensord.toml").read_text()
    run(TENSORD, "--check", "--config", "/dev/stdin", input=text.replace('"tensord"', GROUP))
