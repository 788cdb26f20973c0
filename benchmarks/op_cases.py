"""Every op beside PyTorch's, in its usual shapes."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import tensord
import torch
from timing import MI, Case, Timer

LARGE, SMALL = 1024, 16
DTYPES = {"f": "float32", "b": "bfloat16", "i": "int64"}

# Each statement, with the initials of the dtypes that it takes. make_names() has the operands.
SURVEY = {
    "a.fill_(3)": "fbi",
    "a.zero_()": "fbi",
    "a[:, ::2] = 3": "fbi",
    "a[1:] = b[1:]": "fbi",
    "a.copy_(b)": "fbi",
    "a.copy_(row)": "fbi",
    "a.copy_(column)": "fbi",
    "a.copy_(b.t())": "fbi",
    "a.copy_(uint8)": "fbi",
    "a.copy_(int32)": "fbi",
    "a.copy_(float16)": "fbi",
    "a.copy_(float64)": "fbi",
    "uint8.copy_(b)": "fbi",
    "float16.copy_(b)": "fbi",
    "float8.copy_(b)": "fb",
    "a.copy_(float8)": "fb",
    "a.masked_fill_(mask, 3)": "fbi",
    "a.masked_fill_(mask[0], 3)": "fbi",
    "a.add_(b)": "fbi",
    "a.add_(torch_tensor)": "fbi",
    "a.add_(3)": "fbi",
    "a.add_(row)": "fbi",
    "a.add_(column)": "fbi",
    "a.add_(b.t())": "fbi",
    "a.add_(uint8)": "fbi",
    "a.add_(b, alpha=3)": "fbi",
    "a.view(-1, 16).add_(row[:16])": "fbi",
    "a.view(-1, 16).mul_(b.view(-1, 16)[:, :1])": "fbi",
    "a[:, ::2].add_(b[:, ::2])": "fbi",
    "a.view(-1, 16)[:, :8].add_(3)": "fbi",
    "a.view(-1, 16)[:, :3].mul_(b.view(-1, 16)[:, :3])": "fbi",
    "a.sub_(b)": "fbi",
    "a.mul_(b)": "fbi",
    "a.mul_(3)": "fbi",
    "a.div_(b)": "fb",
    "a.div_(3)": "fb",
    "a.div_(column)": "fb",
    "a.div_(b, rounding_mode='trunc')": "fbi",
    "a.div_(b, rounding_mode='floor')": "fbi",
    "a.div_(3, rounding_mode='floor')": "fbi",
    "a.pow_(2)": "fbi",
    "a.pow_(3)": "fbi",
    "a.pow_(1.7)": "fb",
    "a.pow_(b)": "fbi",
    "a.neg_()": "fbi",
    "a.abs_()": "fbi",
    "a.relu_()": "fbi",
    "a.sqrt_()": "fb",
    "a.exp_()": "fb",
    "a.log_()": "fb",
    "a.clamp_(2, 5)": "fbi",
    "a.clamp_(min=b)": "fbi",
    "a.lerp_(b, 0.1)": "fb",
    "a.lerp_(b, c)": "fb",
    "a.addcmul_(b, c, value=3)": "fbi",
    "a.addcdiv_(b, c, value=3)": "fb",
    "a.index_add_(0, index, b)": "fbi",
    "a.index_add_(1, index, b)": "fbi",
    "a.view(-1).index_add_(0, places, b.view(-1))": "fbi",
    "a.index_copy_(0, index, b)": "fbi",
    "a.index_copy_(1, index, b)": "fbi",
    "a.view(-1).index_copy_(0, places, b.view(-1))": "fbi",
    "a.uniform_()": "fb",
    "a.normal_()": "fb",
    "a == b": "fbi",
    "a > 3": "fbi",
    "a + b": "fbi",
    "a.clone()": "fbi",
    "a.half()": "fbi",
    "cat([a, b])": "fbi",
}

# Methods that are named as ops are, and compute nothing.
NOT_OPS = {"resize_"}


def check_all_are_timed() -> None:
    """A Tensor gets a method for each row of ops/table.cc."""
    ops = {name for name in dir(tensord.Tensor) if name.endswith("_") and name[0] != "_"}
    untimed = sorted(op for op in ops - NOT_OPS if not any(f".{op}(" in code for code in SURVEY))
    if untimed:
        raise SystemExit(f"{', '.join(untimed)} must be added to SURVEY in {__file__}")


def make_names(store: tensord.Store, dtype: str, side: int) -> list[dict[str, Any]]:
    """Our operands, then PyTorch's over the same memory, so that neither has better pages."""
    torch.manual_seed(0)

    def values(*shape: int, dtype: str = dtype) -> torch.Tensor:
        return (1 + 7 * torch.rand(shape)).to(getattr(torch, dtype))

    made = {
        **{name: values(side, side) for name in ("a", "b", "c", "first")},
        **{n: values(side, side, dtype=n) for n in ("uint8", "int32", "float16", "float64")},
        "float8": values(side, side, dtype="float8_e4m3fn"),
        "row": values(side),
        "column": values(side, 1),
        "mask": torch.rand(side, side) < 0.5,
        "index": torch.randperm(side),
        "places": torch.randperm(side * side),
    }
    ours = {name: store.tensor(tensor) for name, tensor in made.items()}
    # Not by torch(), which would have each of our ops tell autograd about its write.
    theirs = {
        name: torch.from_numpy(tensor.view("uint8").numpy()).view(made[name].dtype)
        for name, tensor in ours.items()
    }
    foreign = {"torch_tensor": made["b"]}
    return [{**ours, **foreign, "cat": tensord.cat}, {**theirs, **foreign, "cat": torch.cat}]


def timer(code: str, names: dict[str, Any], seconds: float, before: str = "pass") -> Timer:
    """The median of as many runs as fit in that time, after one to warm up."""
    scope = dict(names)
    exec(f"def prepare(): {before}\ndef run(): {code}", scope)

    def once() -> float:
        scope["prepare"]()
        start = time.perf_counter()
        scope["run"]()
        return time.perf_counter() - start

    def median() -> float:
        if torch.get_num_threads() > 1:
            time.sleep(0.01)  # The other side's threads may still be spinning.
        end, warm_up = time.perf_counter() + seconds, once()
        times = [warm_up if warm_up > seconds else once()]
        while time.perf_counter() < end:
            times.append(once())
        return statistics.median(times)

    return median


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    tensord.set_num_threads(count)


def speedup(code: str, sides: list[dict[str, Any]], threads: int, seconds: float) -> float:
    """From each side's best round, since a thread that loses its core costs milliseconds."""
    use_threads(threads)
    # Each run starts from the same values, or exp_ would soon be timed on infinities.
    ours, theirs = (timer(code, names, seconds, "a.copy_(first)") for names in sides)
    rounds = [(ours(), theirs()) for _ in range(3)]
    return min(peer for _, peer in rounds) / min(own for own, _ in rounds)


def report_ops(store: tensord.Store, words: str = "") -> None:
    """Prints PyTorch's time over ours, for the statements that have those words."""
    check_all_are_timed()
    chosen = {code: initials for code, initials in SURVEY.items() if words in code}
    if not chosen:
        return
    large = {initial: make_names(store, dtype, LARGE) for initial, dtype in DTYPES.items()}
    small = make_names(store, "float32", SMALL)
    print("\n| 1024 x 1024, with 1 / 2 threads | float32 | bfloat16 | int64 | 16 x 16, float32 |")
    print("|---|---|---|---|---|")
    for code, initials in chosen.items():
        cells = [
            " / ".join(f"{speedup(code, sides, threads, 0.003):.2f}" for threads in (1, 2))
            if initial in initials
            else ""
            for initial, sides in large.items()
        ]
        cells.append(f"{speedup(code, small, 1, 0.0005):.2f}")
        print(f"| `{code}` | " + " | ".join(cells) + " |", flush=True)


def elementwise(
    store: tensord.Store, code: str, dtype: str, side: int, threads: int
) -> tuple[Timer, Timer]:
    use_threads(threads)
    a, b = (torch.ones(side, side, dtype=getattr(torch, dtype)) for _ in range(2))
    ours = {"a": store.tensor(a), "b": store.tensor(b)}
    return timer(code, ours, 0.02), timer(code, {"a": a, "b": b}, 0.02)


def sparse_update(
    store: tensord.Store, width: int, threads: int, same_memory: bool
) -> tuple[Timer, Timer]:
    """Each call has new rows, as in training, so none is in a cache."""
    use_threads(threads)
    table = torch.ones(2**20, width)
    ours = store.tensor(table)
    names = {"rows": torch.zeros(5000).long(), "grads": torch.rand(5000, width)}
    code, before = "table.index_add_(0, rows, grads)", "rows.random_(2**20)"
    return (
        timer(code, {**names, "table": ours}, 0.02, before),
        timer(code, {**names, "table": ours.torch() if same_memory else table}, 0.02, before),
    )


def beside_the_same_job(store: tensord.Store, code: str, peer: str) -> tuple[Timer, Timer]:
    """For a tiny op that loses to PyTorch's own, which neither locks nor shares."""
    use_threads(1)
    ours, theirs = make_names(store, "float32", SMALL)
    theirs["lock"] = multiprocessing.Lock()
    return timer(code, ours, 0.005), timer(peer, theirs, 0.005)


def ordered_scatter(store: tensord.Store, dtype: str) -> tuple[Timer, Timer]:
    """Otherwise PyTorch leaves it to chance which value a repeated index gets."""
    use_threads(2)
    code = "a.view(-1).index_copy_(0, places, b.view(-1))"
    ours, theirs = (timer(code, names, 0.02) for names in make_names(store, dtype, LARGE))

    def in_order() -> float:
        torch.use_deterministic_algorithms(True)
        seconds = theirs()
        torch.use_deterministic_algorithms(False)
        return seconds

    return ours, in_order


def checked_scatter(store: tensord.Store, dtype: str) -> tuple[Timer, Timer]:
    """Otherwise PyTorch finds a bad index only after it has applied those before it."""
    use_threads(1)
    code = "a.view(-1).index_add_(0, places, b.view(-1))"
    ours, theirs = make_names(store, dtype, LARGE)
    theirs["copy"] = theirs["places"].clone()
    checked = "copy.copy_(places).numpy().view('uint64').max(); " + code.replace("places", "copy")
    return timer(code, ours, 0.02), timer(checked, theirs, 0.02)


def floor_cases(store: tensord.Store) -> Iterator[Case]:
    for code in ("a + b", "a.clone()", "a.half()", "cat([a, b])"):
        for what, peer in [
            ("under `multiprocessing.Lock`", f"\n with lock: {code}"),
            ("and `share_memory_()`", f"({code}).share_memory_()"),
        ]:
            title = f"floor: `{code}`, 16 x 16 / PyTorch's {what}"
            yield Case(title, 0, partial(beside_the_same_job, store, code, peer))
    for code in ("a.copy_(b)", "a.copy_(float16)", "a.view(-1).index_add_(0, places, b.view(-1))"):
        title = f"floor: `{code}`, 16 x 16 / PyTorch's under `multiprocessing.Lock`"
        yield Case(title, 0, partial(beside_the_same_job, store, code, f"\n with lock: {code}"))
    code = "a.add_(torch_tensor)"
    asked = "s = b.untyped_storage(); s.data_ptr(); s.nbytes(); b.is_neg(); b.dtype"
    yield Case(
        f"floor: `{code}`, 16 x 16 / PyTorch's, after the same checks of the operand",
        0,
        partial(beside_the_same_job, store, code, f"{asked}; {code}"),
    )
    for dtype in ("float32", "int64"):
        title = f"floor: `index_copy_` of 1 Mi single {dtype}, 2 threads / PyTorch's in order"
        yield Case(title, 0, partial(ordered_scatter, store, dtype))
        title = f"floor: `index_add_` of 1 Mi single {dtype} / PyTorch's on a checked index copy"
        yield Case(title, 0, partial(checked_scatter, store, dtype))


def op_cases(store: tensord.Store) -> Iterator[Case]:
    """The headline figures, for which PyTorch has its own memory unless the title says so."""
    for code, dtype, side, target, label in [
        ("a.add_(b)", "float32", 1024, 1, "add_, 4 MiB of float32 / PyTorch"),
        ("a.add_(b)", "bfloat16", 1024, 1.3, "add_, 2 MiB of bfloat16 / PyTorch"),
        ("a.lerp_(b, 0.1)", "float32", 1024, 1, ""),
        ("a.add_(b)", "float32", 8192, 1, ""),
        ("a.add_(b)", "bfloat16", 8192, 1.3, ""),
        ("a.add_(b.t())", "float32", 8192, 4, "add_, transposed / PyTorch"),
    ]:
        title = f"`{code}`, {dtype}, {side * side // MI} Mi, 2 threads / PyTorch"
        yield Case(title, target, partial(elementwise, store, code, dtype, side, 2), label)
    for width, threads, same_memory, label in [
        (128, 1, False, ""),
        (128, 2, False, "index_add_, 5,000 rows / PyTorch"),
        (128, 2, True, ""),
        (32, 2, False, ""),
    ]:
        yield Case(
            f"`index_add_` of 5,000 rows into 1 Mi x {width} float32, "
            f"{threads} thread{'s' * (threads > 1)} / PyTorch{' on the same pages' * same_memory}",
            1.5,
            partial(sparse_update, store, width, threads, same_memory),
            label,
        )
