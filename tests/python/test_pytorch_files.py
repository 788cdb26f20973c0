"""PyTorch's checkpoints, beside torch.save and torch.load."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensord
import torch

TENSORCTL = os.path.join(os.environ["TENSORD_TEST_PROGRAMS"], "tensorctl")


def test_nested_checkpoints(store, tmp_path):
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    checkpoint = {
        "model": {"w": image},
        "epoch": 3,
        "history": [0.1, "note", torch.ones(1)],
        "d": torch.int8,
    }
    torch.save(checkpoint, tmp_path / "old", _use_new_zipfile_serialization=False)
    with pytest.raises(tensord.InvalidArgument, match="not in the zipfile format"):
        store.load("m", tmp_path / "old")  # PyTorch will not read it without running its code.
    torch.save(checkpoint, tmp_path / "c")
    with pytest.warns(UserWarning, match="skipped 'd'"):
        store.load("m", tmp_path / "c")
    assert store.bundle("m").metadata == {"epoch": "3", "history.0": "0.1", "history.1": "note"}
    with pytest.warns(UserWarning, match="left out: epoch"):
        store.save("m", tmp_path / "ours.PTH")
    torch.testing.assert_close(
        torch.load(tmp_path / "ours.PTH"), {"model.w": image, "history.2": torch.ones(1)}
    )
    tensord.share_memory_(torch.zeros(10**6)[:3], "view")
    for suffix in ("pt", "npy", "npz", "h5", "safetensors"):
        store.save("view", tmp_path / f"view.{suffix}")
        assert (tmp_path / f"view.{suffix}").stat().st_size < 5000


def test_pickled_code_never_runs(store, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Payload()}, tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.array([Payload()]))
    with pytest.raises(tensord.InvalidArgument, match="more than weights"):
        store.load("m", tmp_path / "a.pt")
    with pytest.raises(tensord.Unsupported, match=r"\|O"):
        store.load("m", tmp_path / "b.npy")
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_save_follows_a_link_and_keeps_the_mode(store, tmp_path):
    store.put("x", [1, 2])
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link.pt").symlink_to("target")
    store.save("x", tmp_path / "link.pt")
    assert torch.load(tmp_path / "target").tolist() == [1, 2]
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600
    with pytest.raises(tensord.NotFound, match="cannot create"):
        store.save("x", tmp_path / "absent/x.pt")


def test_tensorctl_hands_pytorch_files_to_python(store, tmp_path):
    def tensorctl(python, *words):
        environment = {**os.environ, "TENSORD_PYTHON": python}
        return subprocess.run([TENSORCTL, *words], env=environment, capture_output=True, text=True)

    torch.save({"w": torch.ones(2)}, tmp_path / "in")
    assert (
        "1 tensor,"
        in tensorctl(sys.executable, "load", "m", tmp_path / "in", "--dtype", "half").stdout
    )
    assert tensorctl(sys.executable, "save", "m", tmp_path / "out.pt").returncode == 0
    assert torch.load(tmp_path / "out.pt")["w"].dtype == torch.half
    for python, name, cause in [
        (sys.executable, "absent", "nothing has"),
        ("/no/python", "m", "install"),
    ]:
        result = tensorctl(python, "save", name, tmp_path / "out.pt")
        assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (
            1,
            1,
            True,
        )
