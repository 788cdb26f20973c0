"""Search by meaning, in an index that grows while it answers.

All workers share one copy of the index, and one of the model, which is downloaded at first. In this
folder:

    uvicorn search_service:app --workers 4

    curl localhost:8000/documents --json '["Cats sleep all day.", "Prices rose again in May."]'
    curl 'localhost:8000/search?query=inflation'

Kill a worker, or the whole server, at any time: the index keeps every batch that was acknowledged.
"""

from typing import Annotated, Any

import fastapi
import numpy as np
import tensord
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

torch.set_num_threads(1)  # The workers share the cores.
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model: Any = tensord.from_pretrained(AutoModel, MODEL)
index = tensord.connect().table(
    "documents", {"embedding": (model.config.hidden_size, "float32"), "text": str}
)
app = fastapi.FastAPI()


@torch.no_grad()
def embed(texts: list[str]) -> torch.Tensor:
    """The mean of each text's tokens, at length 1."""
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(dim=1), dim=1)


@app.post("/documents")
def add(texts: Annotated[list[str], fastapi.Body(min_length=1, max_length=256)]) -> list[int]:
    """Returns their ids."""
    first = index.append({"embedding": embed(texts), "text": texts})
    return list(range(first, first + len(texts)))


@app.get("/search")
def search(query: str, count: Annotated[int, fastapi.Query(ge=1)] = 3) -> list[dict[str, object]]:
    scores = index["embedding"].numpy() @ embed([query])[0].numpy()  # No lock, and no copy.
    best = np.argsort(-scores)[:count]
    return [
        {"id": int(row), "text": text, "score": float(scores[row])}
        for row, text in zip(best, index[best]["text"], strict=True)
    ]
