"""Whether a call is the subject of an `async with`.

`channel.receive()` waits and returns a message, also in a coroutine, where the caller may expect
its Timeout there and then. In `async with channel.receive()` the same call must not block the loop.
Python tells a function nothing of how its result is used, so this reads the caller's next
instructions.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType
from typing import Literal

# These come between a call and the use of its result, in one version of Python or another.
_PASSED_OVER = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "COPY"})
_CALLS = frozenset({"CALL", "CALL_FUNCTION", "CALL_METHOD"})


def is_entered(caller: FrameType | None) -> bool:
    """For the frame's present call. It follows the result through returns and variables."""
    while caller is not None:
        use = _use_of_result(caller.f_code, caller.f_lasti)
        if use != "returned":
            return use == "entered"
        caller = caller.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _use_of_result(code: CodeType, offset: int) -> Literal["entered", "returned", "other"]:
    ahead = [
        each
        for each in dis.get_instructions(code)
        if each.offset > offset and each.opname not in _PASSED_OVER
    ]
    first = ahead[0]
    if first.opname == "JUMP_FORWARD":
        return _use_of_result(code, first.argval - 1)
    if first.opname == "RETURN_VALUE":
        return "returned"
    if first.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        loads = (each for each in ahead if _variable_loaded_by(each) == _names_in(first)[0])
        return next((_use_of_result(code, each.offset) for each in loads), "other")
    if first.opname in _CALLS:  # As the argument of an AsyncExitStack's method.
        is_entered = ahead[1].opname == "GET_AWAITABLE" and "enter_async_context" in code.co_names
    else:
        is_method = first.argrepr == "__aexit__" or first.argval == "__aenter__"
        is_entered = first.opname == "BEFORE_ASYNC_WITH" or is_method
    return "entered" if is_entered else "other"


def _names_in(instruction: dis.Instruction) -> tuple[object, ...]:
    """One instruction may stand for two."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


def _variable_loaded_by(instruction: dis.Instruction) -> object:
    is_load = "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
    return _names_in(instruction)[-1] if is_load else None
