"""Whole jobs whose tensors are PyTorch's, on a GPU. On the CPU they check the tests themselves."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")


def late(tensor):
    """A copy that a GPU has not made yet."""
    copy = torch.zeros_like(tensor)
    copy.copy_(copy.clone())  # Loading kernels may wait.
    if tensor.is_cuda:
        torch.cuda._sleep(1 << 26)
    return copy.copy_(tensor)


def trainer(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).to(device)
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8, device=model[0].bias.device)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kept_on", ["cpu", None], ids=["host", "own_device"])
def test_a_trainer_resumes_bit_for_bit(store, device, kept_on):
    generator = torch.random if device == "cpu" else torch.cuda
    model, optimizer = trainer(device)
    for _ in range(2):
        train(model, optimizer)
        state = {"model": model, "adam": optimizer.state_dict(), "rng": generator.get_rng_state()}
        store.publish("run", state, keep=2, device=kept_on)

    store.rollback("run")
    state = store.bundle("run").state()
    resumed, its_optimizer = trainer(device)
    resumed.load_state_dict(state["model"])
    its_optimizer.load_state_dict(state["adam"])
    generator.set_rng_state(state["rng"].cpu())
    train(resumed, its_optimizer)
    assert torch.equal(resumed[0].weight, model[0].weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_comes_back(store, device):
    import torch.distributed.checkpoint as dcp
    from tensord.checkpoint import StorageReader, StorageWriter

    saved = torch.rand(300, 200, device=device)
    dcp.save({"w": late(saved).t()}, storage_writer=StorageWriter("run", store=store))
    loaded = {"w": torch.zeros(200, 300, device=device)}
    dcp.load(loaded, storage_reader=StorageReader("run", store=store))
    assert torch.equal(loaded["w"], saved.t())


def test_each_answer_is_from_one_version_while_a_model_is_swapped(store, device):
    def publish(value):
        weight = torch.full((512, 512), value, device=device)
        store.publish("model", {"weight": late(weight), "bias": weight[0] * 512})

    def make(bundle):
        model = torch.nn.Linear(512, 512, device="meta")
        bundle.load_into(model)
        return model, bundle["weight"][0, 0].item()

    def serve():
        answers, value, deadline = [], 0, time.monotonic() + 30
        while value < 8 and time.monotonic() < deadline:
            model, value = live.get(timeout=30)
            answers.append((model(torch.ones(512, device=device)).detach(), value))
            time.sleep(0.001)
        assert value == 8
        assert all((answer == 1024 * value).all() for answer, value in answers)

    with store.latest("model", make) as live, ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        for value in range(1, 9):
            publish(float(value))
        for server in servers:
            server.result()


@pytest.mark.parametrize("rows", [2, 1000])
def test_channels_and_tables_take_what_is_still_being_computed(store, device, rows):
    values = torch.rand(300, rows, device=device).t()
    expected = values.cpu()

    fixed = store.channel(None, (rows, 300), "float32")
    with fixed.send() as slot:
        slot.copy_(late(values))
    with fixed.receive() as message:
        assert torch.equal(message.torch(), expected)

    free = store.channel(None, capacity="2MiB", slots=2)
    free.put({"x": late(values)})
    free.put({"nested": [late(values)]})
    assert torch.equal(free.get()["x"], expected)
    assert torch.equal(free.get()["nested"][0], expected)

    table = store.table(None, {"fixed": (300, "float32"), "ragged": (None, "float32")})
    table.append({"fixed": late(values), "ragged": list(late(values))})
    assert torch.equal(table["fixed"].torch(), expected)
    assert table[rows - 1]["ragged"].tolist() == expected[-1].tolist()


@pytest.mark.usefixtures("torch_on_gpu")
def test_our_data_loader_pins_what_forked_workers_make(store):
    from tensord.data import DataLoader

    images = torch.rand(64, 3, 128, 128)
    expected = images.cuda()
    loader = DataLoader(images, batch_size=8, num_workers=2, pin_memory=True, store=store)
    copies = []
    for batch in loader:
        assert batch.is_pinned()
        copies.append(batch.cuda(non_blocking=True))
    assert torch.equal(torch.cat(copies), expected)


@pytest.mark.usefixtures("torch_on_gpu")
def test_a_subscribers_queued_copies_keep_their_values(store):
    channel = store.channel(None, 1 << 20, "int32", slots=2, broadcast=True).pin_memory()
    copies = []
    with channel.subscribe() as mine:
        torch.cuda._sleep(1 << 28)
        for i in range(10):
            with channel.send() as slot:
                slot.fill_(i)
            with mine.receive() as message:
                copies.append(message.torch().cuda(non_blocking=True))
    assert [copy.unique().item() for copy in copies] == [*range(10)]
