from harness import PROGRAMS, run


def test_the_gpu_checks_program_passes_on_the_cpu(daemon):
    run(PROGRAMS / "libtorch_on_device", "cpu", env={"TENSORD_SOCKET": daemon.socket})
    assert daemon.store["views"][1].tolist() == [4, 20, 36]
