"""from_pretrained on published models, and with packages that CI lacks: scripts/test-models."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensord
import torch
import transformers
from likeness import assert_alike
from test_pretrained import IDS, private_keys, save, seeded

TEXT = {"input_ids": IDS}
IMAGE = {"pixel_values": torch.randn(1, 3, 224, 224)}
DECODER = {"decoder_input_ids": IDS}
MODELS = [
    ("AutoModelForCausalLM", "openai-community/gpt2", TEXT),
    ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", TEXT),
    ("AutoModelForSeq2SeqLM", "google/flan-t5-small", TEXT | DECODER),
    ("AutoModelForMaskedLM", "google-bert/bert-base-uncased", TEXT),
    ("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased", TEXT),
    ("AutoModelForImageClassification", "microsoft/resnet-50", IMAGE),
    ("AutoModel", "facebook/dinov2-small", IMAGE),
    (
        "AutoModelForSpeechSeq2Seq",
        "openai/whisper-tiny",
        {"input_features": torch.randn(1, 80, 3000)} | DECODER,
    ),
    ("AutoModelForCTC", "facebook/wav2vec2-base-960h", {"input_values": torch.randn(1, 4000)}),
]


def assert_shared(model):
    private = sum(model.get_parameter(key).nbytes for key in private_keys(model))
    assert private < 0.01 * sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("auto", "name", "inputs"), MODELS, ids=[name for _, name, _ in MODELS])
def test_a_model(store, auto, name, inputs, dtype):
    cls, options = getattr(transformers, auto), {"dtype": dtype, "output_loading_info": True}
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    theirs = seeded(cls.from_pretrained, name, **options)
    for _ in range(2):
        ours = seeded(tensord.from_pretrained, cls, name, **options)
        assert_alike(ours, theirs)
    assert len(store.list()) == 1
    ours, theirs = ours[0][0], theirs[0][0]
    assert_shared(ours)
    with torch.inference_mode():
        assert torch.equal(ours(**inputs)[0], theirs(**inputs)[0])
        if ours.can_generate():
            outputs = (model.generate(**inputs, max_new_tokens=3) for model in (ours, theirs))
            assert torch.equal(*outputs)


def test_sentence_transformers(store):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = ["Where are the weights?", "They are in shared memory."]
    for cls, name, run in [
        (SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", lambda m: m.encode(texts)),
        (CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", lambda m: m.predict([texts])),
    ]:
        expected = run(cls(name, device="cpu")).tobytes()
        for _ in range(2):
            model = tensord.from_pretrained(cls, name, device="cpu")
            assert_shared(model)
            assert run(model).tobytes() == expected
    assert len(store.list()) == 2


def test_an_adapter_is_private_and_its_base_shared(store, tmp_path):
    import peft

    cls = transformers.AutoModelForCausalLM
    base = cls.from_pretrained(save(tmp_path / "base"))
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    expected = cls.from_pretrained(tmp_path / "adapter")(IDS).logits
    for _ in range(2):
        model = tensord.from_pretrained(cls, tmp_path / "adapter")
        assert torch.equal(model(IDS).logits, expected)
        assert private_keys(model) == {key for key, _ in model.named_parameters() if "lora" in key}
    assert not torch.equal(tensord.from_pretrained(cls, tmp_path / "base")(IDS).logits, expected)
    assert len(store.list()) == 1


def test_device_maps_and_quantizers(store, tmp_path):
    cls, folder = transformers.AutoModel, save(tmp_path / "model")
    assert_alike(
        tensord.from_pretrained(cls, folder, device_map="cpu"),
        cls.from_pretrained(folder, device_map="cpu"),
    )
    for options, reason in [
        ({"device_map": {"": "disk"}, "offload_folder": tmp_path}, "bound for disk"),
        ({"device_map": "meta"}, "bound for meta"),
        ({"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}, "quantizer"),
    ]:
        with pytest.raises(tensord.Unsupported, match=reason):
            tensord.from_pretrained(cls, folder, **options)


def test_the_search_service_finds_what_is_added_while_it_answers(store):
    service = runpy.run_path(str(Path(__file__).parents[2] / "examples/python/search_service.py"))
    add, search = service["add"], service["search"]
    assert search("anything") == []
    assert add(["Cats sleep all day.", "Prices rose again in May."]) == [0, 1]
    with ThreadPoolExecutor(2) as threads:
        adding = threads.map(add, ([f"Bus {i} leaves at noon."] * 8 for i in range(20)))
        for _ in range(10):
            assert search("inflation")[0]["text"] == "Prices rose again in May."
        assert sorted(i for ids in adding for i in ids) == list(range(2, 162))
    (new,) = add(["The comet returns every 76 years."])
    assert search("astronomy", 1)[0]["id"] == new
