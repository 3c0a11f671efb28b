"""Vector functions that call the C library once a lane."""

from __future__ import annotations

from tensorbackend.loops.form import FUNCTIONS

# A loop, because unrolled calls cost compile time and gain nothing.
_LOOP = """\
define internal {vector} @{symbol}({parameters}) noinline nounwind willreturn memory(none) optsize {{
entry:
{spills}
  br label %loop
loop:
  %lane = phi i64 [0, %entry], [%next, %loop]
{loads}
  %result = call {scalar} @{callee}({arguments}) nobuiltin
  store {scalar} %result, ptr %place0
  %next = add i64 %lane, 1
  %finished = icmp eq i64 %next, {lanes}
  br i1 %finished, label %exit, label %loop
exit:
  %results = load {vector}, ptr %lanes0
  ret {vector} %results
}}
"""


def lane_by_lane(name: str, dtype: str, lanes: int) -> tuple[str, dict[str, str]]:
    """The symbol and definitions of a function that applies the C library's `name` to each lane."""
    scalar, suffix = ("float", "f") if dtype == "float32" else ("double", "")
    vector = f"<{lanes} x {scalar}>"
    callee = ("fmod" if name == "rem" else name) + suffix
    operands = range(2 if name == "rem" else FUNCTIONS[name])
    symbol = f"tb.libm.{name}.{lanes}x{dtype}"
    text = _LOOP.format(
        vector=vector,
        scalar=scalar,
        symbol=symbol,
        callee=callee,
        lanes=lanes,
        parameters=", ".join(f"{vector} %x{i}" for i in operands),
        spills="\n".join(f"  %lanes{i} = alloca {vector}\n  store {vector} %x{i}, ptr %lanes{i}" for i in operands),
        loads="\n".join(
            f"  %place{i} = getelementptr {scalar}, ptr %lanes{i}, i64 %lane\n  %a{i} = load {scalar}, ptr %place{i}"
            for i in operands
        ),
        arguments=", ".join(f"{scalar} %a{i}" for i in operands),
    )
    declaration = f"declare {scalar} @{callee}({', '.join(scalar for _ in operands)})\n"
    return symbol, {symbol: text, callee: declaration}
