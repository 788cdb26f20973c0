import pytest
import tensord


@pytest.fixture(params=["vmm", "ipc"])
def sharing(request):
    return request.param


@pytest.fixture
def store():
    with tensord.temporary() as store:
        if not store.status().gpus:
            pytest.skip("there is no GPU")
        yield store


@pytest.fixture
def real_gpu(store):
    if store.status().gpus[0].name == "Simulated GPU":
        pytest.skip("PyTorch and CuPy cannot run on the simulated driver")
