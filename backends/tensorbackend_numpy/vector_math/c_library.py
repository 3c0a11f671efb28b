"""Calls to the C library, one lane at a time: for functions with no vector version, and for rare arguments."""

from __future__ import annotations

from tensorbackend_numpy.vector_math.builder import Float, Mask

# Replaces the lanes of %usual whose bits are set in %chosen, which is not 0. The time goes into the calls, so to save
# compile time this is one loop for all callees, out of line and not optimised.
_LOOP = """\
define internal {vector} @{symbol}(ptr %callee, {bits} %chosen, {vector} %usual, {parameters})
    noinline nounwind optnone {{
entry:
  %results = alloca {vector}
  store {vector} %usual, ptr %results
{spills}
  br label %loop
loop:
  %waiting = phi {bits} [%chosen, %entry], [%later, %loop]
  %lane = call {bits} @llvm.cttz.{bits}({bits} %waiting, i1 true)
{loads}
  %plain = call {scalar} %callee({arguments}) nobuiltin
  %result = {refinement}
  %place = getelementptr {scalar}, ptr %results, {bits} %lane
  store {scalar} %result, ptr %place
  %below = sub {bits} %waiting, 1
  %later = and {bits} %waiting, %below
  %finished = icmp eq {bits} %later, 0
  br i1 %finished, label %exit, label %loop
exit:
  %mended = load {vector}, ptr %results
  ret {vector} %mended
}}
"""


def in_every_lane(*arguments: Float) -> Float:
    """The C library's answers for the function being written."""
    return _call("-1", arguments[0], None)


def unless(rare: Mask, result: Float, refiner: str | None = None) -> Float:
    """`result`, but with the C library's answer in the lanes of `rare`.

    `refiner` is the symbol of a scalar function that takes that answer and the arguments, and gives a better one.
    """
    return result.function.rarely(rare, [result], lambda: [_call(rare.packed(), result, refiner)])[0]


def _call(chosen: str, usual: Float, refiner: str | None) -> Float:
    function, vector, scalar, bits = usual.function, usual.type, usual.element, usual.function.lane_bits
    callee = ("fmod" if function.name == "rem" else function.name) + ("f" if scalar == "float" else "")
    operands = range(len(function.arguments))
    symbol = f"{refiner or 'tb.c_library'}.{len(operands)}.{function.lanes}x{scalar}"
    parameters = ", ".join(map(str, function.arguments))
    arguments = ", ".join(f"{scalar} %a{i}" for i in operands)
    refined = f"call {scalar} @{refiner}({scalar} %plain, {arguments})"
    function.needs[callee] = f"declare {scalar} @{callee}({', '.join(scalar for _ in operands)})\n"
    function.needs[f"llvm.cttz.{bits}"] = f"declare {bits} @llvm.cttz.{bits}({bits}, i1)\n"
    function.needs[symbol] = _LOOP.format(
        vector=vector,
        scalar=scalar,
        bits=bits,
        symbol=symbol,
        parameters=parameters,
        spills="\n".join(f"  %lanes{i} = alloca {vector}\n  store {vector} %x{i}, ptr %lanes{i}" for i in operands),
        loads="\n".join(
            f"  %place{i} = getelementptr {scalar}, ptr %lanes{i}, {bits} %lane\n  %a{i} = load {scalar}, ptr %place{i}"
            for i in operands
        ),
        arguments=arguments,
        refinement=refined if refiner else f"bitcast {scalar} %plain to {scalar}",
    )
    return usual.new(f"call {vector} @{symbol}(ptr @{callee}, {bits} {chosen}, {usual}, {parameters})")
