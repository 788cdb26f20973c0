"""Which files load() takes from a folder, beside transformers."""

import json
import re
import shutil

import pytest
import safetensors.torch
import tensord
import torch
import transformers

SHARD = "model-00001-of-00001.safetensors"
INDEX = "model.safetensors.index.json"
DIFFUSION = "diffusion_pytorch_model"


@pytest.fixture(scope="module")
def store():
    """One will do, since each test replaces the bundle that it reads."""
    with tensord.temporary("256MiB") as store:
        yield store


def make(folder, *files):
    """Weights have their name as their one key. A pair is an index and its shard, or a text."""
    for file in files:
        name, content = file if isinstance(file, tuple) else (file, None)
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if ".index." in name.lower():
            path.write_text(json.dumps({"weight_map": {content: content}}))
        elif name.endswith(".json"):
            path.write_text(content or "{}")
        elif name.lower().endswith(".safetensors"):
            safetensors.torch.save_file({name: torch.ones(1)}, path)
        else:
            torch.save({name: torch.ones(1)}, path)


# The first of each is the one that is loaded.
@pytest.mark.parametrize(
    "files",
    [
        ["model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "config.json"],
        ["model.safetensors", (INDEX, "deleted.safetensors")],
        ["model.safetensors", (INDEX, "./model.safetensors")],
        ["model.safetensors", "MODEL.SAFETENSORS", "._model.safetensors"],
        ["model.safetensors", "modules.json", "2_Dense/model.safetensors"],
        ["model.safetensors", "adapter_model.safetensors"],
        ["model.safetensors", ("config.json", '{"limit": [0.0, Infinity]}')],
        ["pytorch_model.bin", "value_head.safetensors", "training_args.bin"],
        ["PYTORCH_MODEL.BIN", "side.safetensors"],
        [SHARD, (INDEX, SHARD), "consolidated.safetensors", "pytorch_model.bin"],
        ["part.bin", ("Pytorch_Model.bin.INDEX.json", "part.bin"), "side.safetensors"],
        [f"{DIFFUSION}.safetensors", f"{DIFFUSION}.fp16.safetensors", f"{DIFFUSION}.bin"],
        [f"{DIFFUSION}.bin", f"{DIFFUSION}.fp16.safetensors"],
        ["model.fp16.safetensors", "pytorch_model.fp16.bin", "._model.fp16.safetensors"],
        [SHARD, ("model.safetensors.index.fp16.json", SHARD)],
        [SHARD, ("mine.safetensors.index.json", SHARD)],
        ["adapter_model.safetensors", "adapter_model.bin", "adapter_config.json", "optimizer.pt"],
        ["adapter_model.bin", "adapter_config.json", "training_args.bin", "rng_state.pth"],
        [
            "sub/mine.safetensors",
            "model.safetensors",
            ("config.json", '{"transformers_weights": "sub/mine.safetensors"}'),
        ],
    ],
    ids=str,
)
def test_a_folder_with_one_model(store, tmp_path, files):
    make(tmp_path, *files)
    store.load("m", tmp_path)
    assert list(store.bundle("m")) == files[:1]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["model.safetensors", (INDEX, SHARD), SHARD], ["model.safetensors", INDEX]),
        (
            ["model.safetensors", "adapter_model.bin", "adapter_config.json"],
            ["adapter_model.bin", "model.safetensors"],
        ),
        (["model.safetensors", f"{DIFFUSION}.bin"], [f"{DIFFUSION}.bin", "model.safetensors"]),
        (
            ["a.fp16.safetensors", "a.bf16.safetensors"],
            ["a.bf16.safetensors", "a.fp16.safetensors"],
        ),
        (["best.pt", "head.safetensors"], ["best.pt", "head.safetensors"]),
        ([SHARD], [SHARD]),
        ([SHARD, "head.safetensors"], ["head.safetensors", SHARD]),
        (
            [("a.safetensors.index.json", "absent.safetensors"), "head.safetensors"],
            ["a.safetensors.index.json", "head.safetensors"],
        ),
        (
            ["model_index.json", "lora.safetensors", f"unet/{DIFFUSION}.bin", "scheduler/a.json"],
            ["lora.safetensors", "unet/"],
        ),
        (["0_Transformer/pytorch_model.bin", "modules.json"], ["0_Transformer/"]),
        (["snapshots/abc/model.safetensors", "blobs/1"], ["snapshots/abc/"]),
        ([("config.json", '{"transformers_weights": "../a.safetensors"}')], ["../a.safetensors"]),
        (["config.json", "training_args.bin"], []),
    ],
    ids=str,
)
def test_a_refusal_names_what_could_be_meant(store, tmp_path, files, named):
    make(tmp_path, *files)
    with pytest.raises(tensord.InvalidArgument) as caught:
        store.load("m", tmp_path)
    assert re.findall('"(.*?)"', str(caught.value)) == ["m", str(tmp_path), *named]


def test_a_missing_shard_is_not_passed_over(store, tmp_path):
    make(tmp_path, (INDEX, SHARD), "pytorch_model.bin")
    with pytest.raises(tensord.NotFound, match=SHARD):
        store.load("m", tmp_path)


def test_the_links_of_hugging_faces_cache(store, tmp_path):
    snapshot = tmp_path / "snapshots/abc"
    make(snapshot, (INDEX, SHARD), SHARD)
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate([INDEX, SHARD]):
        (snapshot / name).rename(tmp_path / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    for path in (snapshot, snapshot / INDEX):
        store.load("m", path)
        assert list(store.bundle("m")) == [SHARD]
    shutil.rmtree(tmp_path / "blobs")
    with pytest.raises(
        tensord.NotFound, match=r'link to "\.\./\.\./blobs/0", which does not exist'
    ):
        store.load("m", snapshot)


def test_folders_that_transformers_has_saved_to_again(store, tmp_path):
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )

    def save(**options):
        transformers.BertModel(config).save_pretrained(tmp_path, **options)

    def check():
        store.load("m", tmp_path)
        expected = transformers.BertModel.from_pretrained(tmp_path).state_dict()
        torch.testing.assert_close(store.bundle("m").torch(), dict(expected), rtol=0, atol=0)

    save(max_shard_size="50KB")
    check()
    save(variant="fp16")
    save()
    assert (tmp_path / INDEX).exists()
    check()
    store.save("m", tmp_path / "model.safetensors")
    check()
    save(max_shard_size="50KB")  # transformers would now load the older, whole file.
    with pytest.raises(tensord.InvalidArgument, match=f'"model.safetensors" and "{INDEX}"'):
        store.load("m", tmp_path)
