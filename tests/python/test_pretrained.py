"""from_pretrained, beside the class's own method."""

import contextlib
import copy
import gc
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import tensord
import torch
import transformers
from likeness import assert_alike
from support import PATIENCE, finish, fork, interrupt_at, run_python
from tensord import _conversion_table, _model_keys, _regions, _transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    conversion_mapping,
)

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # Its thread pool hangs in a child, if the parent used it.

IDS = torch.arange(1, 6)[None]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"intermediate_size": 24, "vocab_size": 32}


def gpt2_config(**changes):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    return GPT2Config(**sizes | {"bos_token_id": 0, "eos_token_id": 0} | changes)


def save(folder, model=None, **options):
    (model or GPT2LMHeadModel(gpt2_config())).save_pretrained(folder, **options)
    return folder


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "gpt2")


@pytest.fixture
def loads(monkeypatch):
    """A counter, across forks, of the times that weights are read for the store."""
    count, load = fork.Value("i", 0), _transformers._load

    def counted(*arguments):
        with count.get_lock():
            count.value += 1
        return load(*arguments)

    monkeypatch.setattr(_transformers, "_load", counted)
    return count


def after_filling(monkeypatch, action):
    """The loader will do it between its copy and its commit."""
    fill = _regions.Packing.fill
    monkeypatch.setattr(_regions.Packing, "fill", lambda *given: (fill(*given), action()))


def is_shared(tensor):
    return tensord._native.find_export(tensor.data_ptr()) is not None


def private_keys(model):
    return {key for key, parameter in model.named_parameters() if not is_shared(parameter)}


def seeded(load, *args, **kwargs):
    torch.manual_seed(1)
    return load(*args, **kwargs), torch.get_rng_state()


def check(cls, name, private=(), **options):
    """The caller that loads and the next both get what the class gives. Returns the latter's."""
    theirs = seeded(cls.from_pretrained, name, output_loading_info=True, **options)
    for _ in range(2):
        ours = seeded(tensord.from_pretrained, cls, name, output_loading_info=True, **options)
        assert_alike(ours, theirs)
        (model, _), _ = ours
        assert private_keys(model) == set(private)
    return model


def t5(**changes):
    config = transformers.T5Config(
        d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, vocab_size=32, **changes
    )
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    """Its experts are stacked as they are loaded, and its rotary buffers are not in the file."""
    config = transformers.MixtralConfig(**TEXT, num_key_value_heads=1, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    return transformers.ResNetModel(config)


def wav2vec2():
    """It has a parametrized weight."""
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**TEXT, **convolutions))


MODELS = {
    "tied": lambda: GPT2LMHeadModel(gpt2_config()),
    "untied": lambda: GPT2LMHeadModel(gpt2_config(tie_word_embeddings=False)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)),
    "t5": t5,
    "mixtral": mixtral,
    "resnet": resnet,
    "wav2vec2": wav2vec2,
}


@pytest.mark.parametrize("kind", MODELS)
def test_it_gives_what_the_class_gives(store, tmp_path, loads, kind):
    made = MODELS[kind]()
    save(tmp_path, made)
    private = {"cls.predictions.bias"} if kind == "bert" else ()  # Tying pads it.
    for dtype in ("auto", torch.bfloat16, torch.float16):
        check(type(made), tmp_path, private, dtype=dtype)
    assert loads.value == len(store.list()) == 3


def test_a_head_that_the_files_untie(store, tmp_path):
    made = t5()
    made.lm_head.weight = torch.nn.Parameter(torch.randn(32, 16))
    model = check(transformers.AutoModelForSeq2SeqLM, save(tmp_path, made), dtype="float16")
    assert model.lm_head.weight is not model.shared.weight
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}


def test_it_computes_and_saves_as_the_class_does(store, tmp_path):
    folder = save(tmp_path / "in", mixtral())
    transformers.GenerationConfig(max_new_tokens=3, repetition_penalty=2.0).save_pretrained(folder)
    ours = check(AutoModelForCausalLM, folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(ours(IDS).logits, theirs(IDS).logits)
    assert torch.equal(ours.generate(IDS), theirs.generate(IDS))
    assert torch.equal(copy.deepcopy(ours)(IDS).logits, theirs(IDS).logits)
    saved = save(tmp_path / "out", ours) / "model.safetensors"
    assert saved.read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"attn_implementation": "eager"},
        {"layer_norm_epsilon": 0.5, "output_hidden_states": True},
        {"config": gpt2_config(activation_function="relu")},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=2)},
        {"key_mapping": {"ln_1": "ln_0", "ln_2": "ln_1", "ln_0": "ln_2"}},
        {"subfolder": "sharded"},
        {"variant": "other"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_arguments_have_their_effect(store, folder, options):
    save(folder / "sharded", max_shard_size="2KB")
    save(folder, variant="other")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    random = {key: torch.randn_like(tensor) for key, tensor in weights.items()}
    safetensors.torch.save_file(random, folder / "new")
    os.replace(folder / "new", folder / "model.safetensors")
    check(AutoModelForCausalLM, folder)
    check(AutoModelForCausalLM, folder, **options)


def test_two_ways_of_asking_share(store, folder, loads, monkeypatch):
    monkeypatch.chdir(folder.parent)
    check(AutoModelForCausalLM, folder, dtype=torch.float32)
    check(GPT2LMHeadModel, folder.name, token="secret", local_files_only=True)
    assert loads.value == 1
    assert "secret" not in str(store.bundle(store.list()[0].name)._all_metadata)


def test_a_pytorch_file_keeps_its_strides_and_aliases(store, tmp_path):
    made = GPT2LMHeadModel(gpt2_config(tie_word_embeddings=False))
    made.config.save_pretrained(tmp_path)
    state, table = made.state_dict(), torch.randn(16, 2)
    state["lm_head.weight"] = state["transformer.wte.weight"] = torch.randn(16, 32).T
    state["transformer.ln_f.weight"], state["transformer.ln_f.bias"] = table[:, 0], table[:, 1]
    torch.save(state, tmp_path / "pytorch_model.bin")
    model = check(GPT2LMHeadModel, tmp_path)
    assert model.lm_head.weight.data_ptr() == model.transformer.wte.weight.data_ptr()
    check(GPT2LMHeadModel, tmp_path, dtype=torch.bfloat16)


def test_what_the_files_lack_is_initialised_by_each_caller(store, folder):
    cls = transformers.AutoModelForSequenceClassification
    check(cls, folder, private={"score.weight"})
    first, second = (tensord.from_pretrained(cls, folder) for _ in range(2))
    assert not torch.equal(first.score.weight, second.score.weight)


def test_mismatched_sizes(store, folder):
    for _ in range(2):
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            tensord.from_pretrained(AutoModel, folder, vocab_size=40)
    check(AutoModel, folder, {"wte.weight"}, vocab_size=40, ignore_mismatched_sizes=True)


def test_in_inference_mode(store, folder):
    with torch.inference_mode():
        check(GPT2LMHeadModel, folder, dtype=torch.bfloat16)


def test_a_cast_goes_straight_into_the_store(store, folder, monkeypatch):
    kinds, fill = set(), _regions._fill
    monkeypatch.setattr(_regions, "_fill", lambda t, r: (kinds.add(type(r.source)), fill(t, r)))
    check(GPT2LMHeadModel, folder, dtype=torch.bfloat16)
    assert kinds == {_regions.Cast}


def test_the_loader_keeps_nothing_of_its_own(store, folder):
    gc.disable()
    try:
        model = tensord.from_pretrained(GPT2LMHeadModel, folder)
        with open("/proc/self/maps") as maps:
            assert str(folder) not in maps.read()
    finally:
        gc.enable()
    assert not private_keys(model)


def subclass(extra):
    class Custom(GPT2LMHeadModel):
        def __init__(self, config, scale=1.0):
            super().__init__(config)
            self.table = torch.full((2,), scale, device="cpu")
            if extra:
                self.lm_head = torch.nn.Linear(16, 32, bias=False, dtype=torch.float64)
            self.post_init()

        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            model, info = super().from_pretrained(*args, **kwargs)
            model.transformer.ln_f.weight.data.mul_(2)
            return model, info

    Custom.__module__ = "__main__"
    return Custom


def test_subclasses_of_one_name_run_their_own_code(store, tmp_path, loads):
    save(tmp_path, MODELS["untied"]())
    for extra in (False, True):
        for scale in (2.0, 3.0):
            assert check(subclass(extra), tmp_path, scale=scale).table[0] == scale
    assert loads.value == 2


def test_a_module_with_two_names_and_an_empty_weight(store, tmp_path):
    class Odd(GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            self.again = self.transformer.ln_f
            self.nothing = torch.nn.Parameter(torch.empty(0, 3))

    made = Odd(gpt2_config())
    made.config.save_pretrained(tmp_path)
    torch.save(made.state_dict(), tmp_path / "pytorch_model.bin")
    for dtype in (torch.float32, torch.bfloat16):
        check(Odd, tmp_path, {"nothing"}, dtype=dtype)
    for entry in store.list():
        assert not {"again.bias", "transformer.ln_f.bias"} <= store.bundle(entry.name).keys()


def test_the_order_of_a_set_does_not_change_the_name(store, folder, loads, monkeypatch):
    for kept in (["ln_1", "ln_2"], ["ln_2", "ln_1"], ["ln_1"]):
        plan = dict.fromkeys(kept, torch.float32)
        monkeypatch.setattr(GPT2LMHeadModel, "_get_dtype_plan", lambda *_, plan=plan: plan)
        check(GPT2LMHeadModel, folder, dtype=torch.float16)
    assert loads.value == 2


def test_a_class_that_loads_in_its_constructor(store, folder):
    class Embedder(torch.nn.Sequential):
        def __init__(self, name, width, device=None):
            super().__init__(AutoModel.from_pretrained(name), torch.nn.Linear(16, width))

    ours = seeded(tensord.from_pretrained, Embedder, folder, 4, device="cpu")
    assert_alike(ours, seeded(Embedder, folder, 4))
    assert private_keys(ours[0]) == {"1.weight", "1.bias"}


def test_the_classes_own_method_stays_private(store, folder):
    tensord.from_pretrained(AutoModel, folder)
    assert not any(map(is_shared, AutoModel.from_pretrained(folder).parameters()))


def test_training_changes_no_other_model(store, folder):
    trained, other = (tensord.from_pretrained(GPT2LMHeadModel, folder) for _ in range(2))
    theirs = GPT2LMHeadModel.from_pretrained(folder)
    for model in (trained, theirs):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert all(map(torch.equal, trained.parameters(), theirs.parameters()))
    assert_alike(other, check(GPT2LMHeadModel, folder))


def overwrite_in_place(folder):
    """With other values, but the same inode, size and time of modification."""
    file = folder / "model.safetensors"
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-4, os.SEEK_END)
        stream.write(torch.rand(1).numpy().tobytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_config(folder):
    gpt2_config(tie_word_embeddings=True, n_layer=0).save_pretrained(folder)


@pytest.mark.parametrize("change", [save, overwrite_in_place, edit_config])
def test_files_that_change_are_loaded_again(store, folder, loads, change):
    check(GPT2LMHeadModel, folder)
    change(folder)
    check(GPT2LMHeadModel, folder)
    assert loads.value == 2


def test_files_that_change_during_the_load(store, folder, loads, monkeypatch):
    after_filling(monkeypatch, lambda: loads.value == 1 and overwrite_in_place(folder))
    assert_alike(
        tensord.from_pretrained(GPT2LMHeadModel, folder), GPT2LMHeadModel.from_pretrained(folder)
    )
    assert (loads.value, len(store.list())) == (2, 1)


def test_files_that_never_stop_changing(store, folder, monkeypatch):
    after_filling(monkeypatch, lambda: overwrite_in_place(folder))
    with pytest.raises(tensord.Conflict, match="files changed while they were being read, 3 times"):
        tensord.from_pretrained(GPT2LMHeadModel, folder)
    assert not store.list()


def test_a_fresh_file_is_read_only_once_another_write_would_show(store, folder, monkeypatch):
    changed, waits = (folder / "model.safetensors").stat().st_ctime_ns, []
    clock = type("Clock", (), {"time_ns": lambda: changed, "sleep": waits.append})
    monkeypatch.setattr(_model_keys, "time", clock)
    check(GPT2LMHeadModel, folder)
    assert waits in ([0.02], [2])


def test_a_hub_id_follows_its_cached_revision(store, tmp_path, loads):
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    for commit in ("a" * 40, "b" * 40):
        save(repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)
        check(AutoModelForCausalLM, "owner/model", **options)
    check(AutoModelForCausalLM, "owner/model", revision="a" * 40, **options)
    assert loads.value == 2


@pytest.mark.parametrize("library", [torch, transformers, safetensors])
def test_another_version_of_a_library_loads_its_own(store, folder, loads, monkeypatch, library):
    check(GPT2LMHeadModel, folder)
    monkeypatch.setattr(f"{library.__name__}.__version__", f"{library.__version__}.1")
    check(GPT2LMHeadModel, folder)
    assert loads.value == 2


def test_what_cannot_be_shared_is_refused(store, folder, monkeypatch):
    class Converted(GPT2LMHeadModel):
        @classmethod
        def from_pretrained(cls, name):
            return super().from_pretrained(name).half()

    class Stateful(GPT2LMHeadModel):
        def set_extra_state(self, state):
            self.state = state

    class FromMemory:
        def __init__(self, name):
            GPT2LMHeadModel.from_pretrained(None, config=gpt2_config(), state_dict={})

    for cls, options, reason in [
        (Stateful, {}, "the model has extra state"),
        (FromMemory, {}, "a state_dict has no files"),
        (GPT2Config, {}, "loaded no weights through transformers"),
        (AutoModel, {"config": gpt2_config(table=torch.ones(1))}, "config.table has a Tensor"),
    ]:
        with pytest.raises(tensord.Unsupported, match=reason):
            tensord.from_pretrained(cls, folder, **options)
    assert not store.list()
    with pytest.raises(tensord.Unsupported, match="moved or converted them all"):
        tensord.from_pretrained(Converted, folder)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"hf_quantizer": object()}, "a quantizer"),
        ({"device_map": {"": "cpu", "lm_head": "disk"}}, "bound for disk"),
        ({"device_map": {"": torch.device("cuda:0")}}, "bound for cuda:0"),
        ({"device_mesh": object()}, "each rank"),
    ],
)
def test_settings_that_cannot_be_shared_are_refused(store, folder, setting, reason):
    """The arguments that lead to these need packages that scripts/test-models has."""

    class Configured(GPT2LMHeadModel):
        @staticmethod
        def _load_pretrained_model(model, state, files, options):
            options = type(options)(**vars(options) | setting)
            return GPT2LMHeadModel._load_pretrained_model(model, state, files, options)

    with pytest.raises(tensord.Unsupported, match=reason):
        tensord.from_pretrained(Configured, folder)


def test_bad_input(store, folder, monkeypatch):
    for arguments, options, message in [
        (("gpt2", AutoModel), {}, "takes a class first"),
        ((AutoModel, None), {}, "id or folder"),
        ((AutoModel, folder), {"store": store.socket}, "must be a tensord.Store"),
    ]:
        with pytest.raises(tensord.InvalidArgument, match=message):
            tensord.from_pretrained(*arguments, **options)
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match="no file named"):
        tensord.from_pretrained(AutoModel, folder)
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(tensord.Unsupported, match=r"or later, not 4\.57\.1"):
        tensord.from_pretrained(AutoModel, folder)


@pytest.mark.parametrize(
    "place", [None, ("forward", 3, 0), ("", 2, "os"), ("", 3, 10**9), ("", 4, [1])]
)
def test_another_bundle_under_its_name_is_refused(store, folder, place):
    tensord.from_pretrained(AutoModel, folder)
    bundle = store.bundle(store.list()[0].name)
    note = json.loads(bundle._all_metadata["tensord.pretrained"])
    if place is not None:
        key, index, value = place
        changed = note["places"][key or "ln_f.bias"] = note["places"]["ln_f.bias"]
        changed[index] = value
    metadata = {"tensord.pretrained": json.dumps(note)} if place else {}
    store.publish(bundle.name, dict(bundle), metadata)
    with pytest.raises(tensord.AlreadyExists, match=r"not this model.*delete it"):
        tensord.from_pretrained(AutoModel, folder)


def test_a_full_store_evicts_unused_models_or_says_why_not(tmp_path):
    first = save(tmp_path / "first", GPT2LMHeadModel(gpt2_config(vocab_size=160_000)))
    second = shutil.copytree(first, tmp_path / "second")
    with tensord.temporary("16MiB") as store:
        model = tensord.from_pretrained(AutoModel, first, store=store)
        (entry,) = store.list()
        with pytest.raises(tensord.OutOfMemory, match=entry.name):
            tensord.from_pretrained(AutoModel, second, store=store)
        del model
        table = store.create("table", 12 << 20, "uint8")
        with pytest.raises(tensord.OutOfMemory, match=f"'table' .* by pid {os.getpid()}"):
            tensord.from_pretrained(AutoModel, second, store=store)
        store.delete("table")
        del table
        for folder in (second, first):
            ours = tensord.from_pretrained(AutoModel, folder, store=store)
            assert_alike(ours, AutoModel.from_pretrained(folder))
            assert len(store.list()) == 1
            del ours


def after_committing(monkeypatch, action):
    commit = tensord.StagedBundle.commit
    monkeypatch.setattr(
        tensord.StagedBundle, "commit", lambda self: (commit(self), action(self.name))
    )


def test_it_is_not_evicted_before_its_loader_has_it(tmp_path, loads, monkeypatch):
    save(tmp_path, GPT2LMHeadModel(gpt2_config(vocab_size=160_000)))
    with tensord.temporary("16MiB") as store:
        open_bundle = tensord._native.Connection.get_or_publish

        def crowded(connection, name, publish, timeout):
            def publish_and_crowd():
                publish()
                with contextlib.suppress(tensord.OutOfMemory):
                    store.create(None, 10_000_000, "uint8")

            return open_bundle(connection, name, publish_and_crowd, timeout)

        monkeypatch.setattr(tensord._native.Connection, "get_or_publish", crowded)
        tensord.from_pretrained(AutoModel, tmp_path, store=store)
    assert loads.value == 1


def test_one_that_is_deleted_at_once_is_loaded_again(store, folder, loads, monkeypatch):
    after_committing(monkeypatch, lambda name: loads.value == 1 and store.delete(name))
    check(AutoModel, folder)
    assert loads.value == 2


def start(target, *arguments):
    process = fork.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def test_one_of_many_processes_loads(store, folder, loads):
    for process in [start(check, AutoModel, folder) for _ in range(4)]:
        finish(process)
    assert loads.value == 1


def test_a_waiter_takes_over_from_a_killed_loader(store, folder, loads, monkeypatch):
    loading, asked = fork.Semaphore(0), fork.Semaphore(0)
    after_filling(
        monkeypatch, lambda: loads.value == 1 and (loading.release(), time.sleep(PATIENCE))
    )
    loader = start(check, AutoModel, folder)
    assert loading.acquire(timeout=PATIENCE)
    name_for = _model_keys.name_for
    monkeypatch.setattr(
        _model_keys, "name_for", lambda *given: (name_for(*given), asked.release())[0]
    )

    def give_up():
        with pytest.raises(KeyboardInterrupt):
            tensord.from_pretrained(AutoModel, folder)

    waiter, impatient = start(check, AutoModel, folder), start(give_up)
    for _ in range(2):
        assert asked.acquire(timeout=PATIENCE)
    os.kill(impatient.pid, signal.SIGINT)
    finish(impatient)
    loader.kill()
    loader.join()
    finish(waiter)
    assert (loads.value, len(store.list())) == (2, 1)


def test_ctrl_c_leaves_nothing_in_the_way(store, folder):
    def load():
        tensord.from_pretrained(GPT2LMHeadModel, folder, dtype=torch.bfloat16)

    step = 0
    while interrupt_at(step, load):
        for entry in store.list():
            store.delete(entry.name)
        step += 1 + step // 8
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check, GPT2LMHeadModel, folder).result(PATIENCE)
    assert not any(map(is_shared, AutoModel.from_pretrained(folder).parameters()))


def test_threads_with_different_dtypes(store, folder, loads):
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 4
    with ThreadPoolExecutor(6) as pool:
        models = list(
            pool.map(lambda d: tensord.from_pretrained(GPT2LMHeadModel, folder, dtype=d), dtypes)
        )
    assert (loads.value, torch.get_default_dtype()) == (3, torch.float32)
    for model, dtype in zip(models, dtypes, strict=True):
        assert_alike(model, GPT2LMHeadModel.from_pretrained(folder, dtype=dtype))


def test_a_fork_waits_for_a_model_that_is_being_built(store, folder):
    building, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)

    class Slow(GPT2LMHeadModel):
        def __init__(self, config):
            building.set()
            assert forking.wait(PATIENCE)
            super().__init__(config)

    def in_child():
        assert torch.get_default_dtype() == torch.float32
        check(GPT2LMHeadModel, folder)

    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(tensord.from_pretrained, Slow, folder, dtype=torch.bfloat16)
        assert building.wait(PATIENCE)
        finish(start(in_child))
        built.result()


def test_a_new_interpreter_attaches_and_can_fork_after_loading(store, tmp_path):
    save(tmp_path, GPT2LMHeadModel(gpt2_config(vocab_size=20_000)))  # Enough for the thread pool.
    tensord.from_pretrained(GPT2LMHeadModel, tmp_path)
    run_python(f"""
        import os, signal, sys, tensord
        assert not {{"torch", "transformers"}} & sys.modules.keys()
        import torch, transformers
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(2)
        for dtype in ("float32", "bfloat16"):
            model = tensord.from_pretrained(transformers.GPT2LMHeadModel, "{tmp_path}", dtype=dtype)
        if os.fork() == 0:
            signal.alarm({PATIENCE})
            model.lm_head.weight.sum()
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    assert len(store.list()) == 2


def test_the_table_of_conversions_is_transformers_own(monkeypatch):
    expected = conversion_mapping._build_checkpoint_conversion_mapping()
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    _conversion_table.build()
    assert conversion_mapping._checkpoint_conversion_mapping_cache.keys() == expected.keys()
    for kind, entries in expected.items():
        assert_alike(conversion_mapping.get_checkpoint_conversion_mapping(kind), entries)
