"""Calls to the C library, one lane at a time: for functions with no vector version, and for rare arguments."""

from __future__ import annotations

from tensorbackend_numpy.vector_math.builder import Float, Function, Mask

# Replaces the lanes of %usual whose bits are set in %chosen, which is not 0. It stays a loop and out of line, because
# unrolled calls cost compile time and gain nothing. `nobuiltin` keeps LLVM from putting its own answers in.
_LOOP = """\
define internal {vector} @{symbol}({word} %chosen, {vector} %usual, {parameters}) noinline nounwind optsize {{
entry:
  %results = alloca {vector}
  store {vector} %usual, ptr %results
{spills}
  br label %loop
loop:
  %waiting = phi {word} [%chosen, %entry], [%later, %loop]
  %position = call {word} @llvm.cttz.{word}({word} %waiting, i1 true)
  %lane = zext {word} %position to i64
{loads}
  %result = call {scalar} @{callee}({arguments}) nobuiltin
  %place = getelementptr {scalar}, ptr %results, i64 %lane
  store {scalar} %result, ptr %place
  %below = sub {word} %waiting, 1
  %later = and {word} %waiting, %below
  %finished = icmp eq {word} %later, 0
  br i1 %finished, label %exit, label %loop
exit:
  %mended = load {vector}, ptr %results
  ret {vector} %mended
}}
"""


def in_every_lane(*arguments: Float) -> Float:
    """The C library's answers for the function being written."""
    return _call(_declare(arguments[0].function), "-1", arguments[0])


def unless(rare: Mask, result: Float, scalar_version: str | None = None) -> Float:
    """`result`, but in the lanes of `rare` the answer of the C library, or of a scalar function that wraps it."""
    callee = scalar_version or _declare(result.function)
    return result.function.rarely(rare, [result], lambda: [_call(callee, rare.packed(), result)])[0]


def _declare(function: Function) -> str:
    """Declare the C function of which `function` is the vector version, and give its symbol."""
    callee = ("fmod" if function.name == "rem" else function.name) + ("f" if function.dtype == "float32" else "")
    types = [argument.element for argument in function.arguments]
    function.needs[callee] = f"declare {types[0]} @{callee}({', '.join(types)})\n"
    return callee


def _call(callee: str, chosen: str, usual: Float) -> Float:
    function = usual.function
    vector, scalar, word = usual.type, usual.element, f"i{function.lanes}"
    symbol = f"tb.lanes.{callee}.{function.lanes}"
    operands = range(len(function.arguments))
    parameters = ", ".join(map(str, function.arguments))
    function.needs[f"llvm.cttz.{word}"] = f"declare {word} @llvm.cttz.{word}({word}, i1)\n"
    function.needs[symbol] = _LOOP.format(
        vector=vector,
        scalar=scalar,
        word=word,
        symbol=symbol,
        callee=callee,
        parameters=parameters,
        spills="\n".join(f"  %lanes{i} = alloca {vector}\n  store {vector} %x{i}, ptr %lanes{i}" for i in operands),
        loads="\n".join(
            f"  %place{i} = getelementptr {scalar}, ptr %lanes{i}, i64 %lane\n  %a{i} = load {scalar}, ptr %place{i}"
            for i in operands
        ),
        arguments=", ".join(f"{scalar} %a{i}" for i in operands),
    )
    return usual.new(f"call {vector} @{symbol}({word} {chosen}, {usual}, {parameters})")
