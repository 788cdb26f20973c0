import pytest
import tensord


@pytest.fixture(params=["vmm", "ipc"])
def sharing(request):
    return request.param


@pytest.fixture(scope="session")
def gpus():
    """Their names. With none it skips, and says why."""
    with tensord.temporary() as store:
        if not store.status().gpus:
            with pytest.raises(tensord.Error) as refusal:
                store.create(None, 1, device="cuda")
            pytest.skip(str(refusal.value))
        return [gpu.name for gpu in store.status().gpus]


@pytest.fixture
def store(gpus):
    with tensord.temporary() as store:
        yield store


@pytest.fixture
def is_simulated(gpus):
    return gpus[0] == "Simulated GPU"


@pytest.fixture
def two_gpus(gpus):
    if len(gpus) < 2:
        pytest.skip("there is only one GPU")


@pytest.fixture
def torch_on_gpu(is_simulated):
    if is_simulated:
        pytest.skip("PyTorch cannot run on the simulated driver")
    torch = pytest.importorskip("torch")
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # The first is from a build without CUDA.
        pytest.skip(f"PyTorch cannot use CUDA: {' '.join(str(error).split())}")
    return torch


@pytest.fixture(params=["cpu", "cuda:0"], ids=["on_cpu", "on_gpu"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("torch_on_gpu")
    return request.param


@pytest.fixture
def cupy(is_simulated):
    if is_simulated:
        pytest.skip("CuPy cannot run on the simulated driver")
    return pytest.importorskip("cupy")
