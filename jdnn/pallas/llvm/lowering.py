"""Walks a kernel's jaxpr and emits its refs and control flow. Refs become pointers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn, Literal
from llvmlite import ir

from jdnn.pallas.llvm import halves
from jdnn.pallas.llvm.arithmetic import (
    Arithmetic,
    constant,
    scalar_type,
    shaped_like,
    unsupported,
    value_type,
)
from jdnn.pallas.llvm.target import Target

I8, I64 = ir.IntType(8), ir.IntType(64)
CACHE_LINE = 64
_FLOAT32 = np.dtype(np.float32)

Values = list[ir.Value]


class Lowering:
    """Emits one grid point's code. `scratch_bytes` grows to the scratch space that it needs."""

    def __init__(self, builder: Arithmetic, target: Target, scratch: ir.Value, ids: Values):
        self.builder, self.target, self.scratch, self.program_ids = builder, target, scratch, ids
        self.scratch_bytes = 0

    def run(self, jaxpr: Any, args: Sequence[ir.Value]) -> Values:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

        def read(var: Any) -> ir.Value:
            return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, x: Values) -> Values:
        params, name = eqn.params, eqn.primitive.name
        match name:
            case "jit":
                return self.run(params["jaxpr"], x)
            case "reshard":  # Gradients have these under a mesh, but a kernel has one device.
                return x
            case "program_id":
                return [self.program_ids[params["axis"]]]
            case "run_scoped":
                refs = [*params["jaxpr"].constvars, *params["jaxpr"].invars][len(x) :]
                return self.run(params["jaxpr"], x + [self.allocate(ref.aval) for ref in refs])
            case "get" | "swap":
                return [self.access(eqn, x)]
            case "scan":
                return self.scan(eqn, x)
            case "while":
                tested, fixed = params["cond_nconsts"], params["body_nconsts"]
                return self.loop(
                    x[tested + fixed :],
                    lambda carry: self.run(params["cond_jaxpr"], x[:tested] + carry)[0],
                    lambda carry: self.run(params["body_jaxpr"], x[tested:][:fixed] + carry),
                )
            case "cond":
                return self.branch(params["branches"], x[0], x[1:])
        if len(eqn.outvars) != 1:
            raise unsupported(f"the primitive '{name}'")
        result: Any = eqn.outvars[0].aval
        if name == "iota":
            return [constant(np.indices(result.shape)[params["dimension"]], result)]
        if not x or params.get("rounding_method") == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
            raise unsupported(f"the primitive '{name}' with {params}")
        operand: Any = eqn.invars[-1].aval
        if name == "convert_element_type":
            return [self.convert(x[0], operand.shape, operand.dtype, result.dtype)]
        if name == "bitcast_convert_type":
            return [self.builder.bitcast(x[0], value_type(result))]
        shapes = {var.aval.shape for var in eqn.invars if var.aval.size > 1}  # type: ignore[attr-defined]
        if result.shape and shapes - {result.shape}:
            raise unsupported(f"the primitive '{name}' from shapes {shapes} to {result.shape}")
        return [self.builder.primitive(name, operand.dtype, value_type(result), *x)]

    def convert(self, value: ir.Value, shape: Any, source: np.dtype, target: np.dtype) -> ir.Value:
        builder = self.builder
        half, single = (shaped_like(value.type, kind) for kind in (ir.HalfType(), ir.FloatType()))

        def inline(function: Callable, dtype: type) -> ir.Value:
            jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype))
            return self.run(jaxpr, [value])[0]

        if source == target:
            return value
        if source.name in halves.WIDEN:
            if source == np.float16 and self.target.converts_float16:
                value = builder.fpext(builder.bitcast(value, half), single)
            else:
                value = inline(halves.WIDEN[source.name], np.uint16)
            return self.convert(value, shape, _FLOAT32, target)
        if target.name in halves.NARROW:
            value = self.convert(value, shape, source, _FLOAT32)
            if target == np.float16 and self.target.converts_float16:
                bits = shaped_like(value.type, scalar_type(target))
                return builder.bitcast(builder.fptrunc(value, half), bits)
            return inline(halves.NARROW[target.name], np.float32)
        return builder.convert(value, source, target)

    def allocate(self, aval: Any) -> ir.Value:
        address = self.builder.gep(self.scratch, [I64(self.scratch_bytes)], source_etype=I8)
        size = math.prod(aval.shape) * aval.dtype.itemsize
        self.scratch_bytes += pl.cdiv(size, CACHE_LINE) * CACHE_LINE
        return address

    def access(self, eqn: JaxprEqn, x: Values) -> ir.Value:
        """Loads from a ref and, for a swap, stores to it. No index can leave the ref."""
        builder, stores = self.builder, eqn.primitive.name == "swap"
        ref: Any = eqn.invars[0].aval
        if ref.dtype.kind == "b" or 0 in ref.shape:
            raise unsupported(f"a boolean or empty ref, here {ref}")
        dynamic = [_Index(*pair) for pair in zip(x, eqn.invars, strict=True)][1 + stores :]
        indexers = eqn.params["tree"].unflatten(dynamic)
        if len(indexers) > 1 or not all(hasattr(indexer, "indices") for indexer in indexers):
            raise unsupported("a view of a ref")
        indices = indexers[0].indices if indexers else [pl.ds(0, size) for size in ref.shape]
        offset = I64(0)
        for axis, (size, index) in enumerate(zip(ref.shape, indices, strict=True)):
            start, length = index, 1
            if isinstance(index, pl.Slice):
                if index.stride != 1 or axis != len(indices) - 1:
                    raise unsupported("a slice that has a stride or is not on a ref's last axis")
                start, length = index.start, cast(int, index.size)
            offset = builder.add(builder.mul(offset, I64(size)), self.clamp(start, size, length))
        address = builder.gep(x[0], [offset], inbounds=True, source_etype=scalar_type(ref.dtype))
        old = builder.load(address, typ=value_type(eqn.outvars[0].aval), align=ref.dtype.itemsize)
        if stores:
            builder.store(builder.splat(x[1], old.type), address, align=ref.dtype.itemsize)
        return old

    def clamp(self, index: Any, size: int, length: int) -> ir.Value:
        """The interpreter's rule: a negative index counts from the end, then all are clamped.

        LLVM removes what it can prove idle, as for loop counters. Unsigned indices cost least.
        """
        builder = self.builder
        if not isinstance(length, int) or length > size:
            raise unsupported("a slice whose length is dynamic or exceeds its axis")
        if not isinstance(index, _Index):
            return I64(int(np.clip(index + size * (index < 0), 0, size - length)))
        if index.aval.shape:
            raise unsupported("an array as an index")
        start = builder.convert(index.value, index.aval.dtype, np.dtype(np.int64))
        if index.aval.dtype.kind == "i":
            wrapped = builder.intrinsic("smax", I64, builder.add(start, I64(size)), I64(0))
            start = builder.select(builder.icmp_signed("<", start, I64(0)), wrapped, start)
        return builder.intrinsic("umin", I64, start, I64(size - length))

    def loop(
        self, carry: Values, test: Callable[[Values], ir.Value], step: Callable[[Values], Values]
    ) -> Values:
        builder, before = self.builder, self.builder.block
        head, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        phis = [builder.phi(value.type) for value in carry]
        builder.cbranch(test(phis), body, after)
        builder.position_at_end(body)
        for phi, first, later in zip(phis, carry, step(phis), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        return phis

    def scan(self, eqn: JaxprEqn, x: Values) -> Values:
        """A loop with a static trip count, unrolled as the kernel asks."""
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        outer, inner = [*eqn.invars, *eqn.outvars], [*body.in_avals, *body.out_avals]
        if any(var.aval.shape != aval.shape for var, aval in zip(outer, inner, strict=True)):  # type: ignore[attr-defined]
            raise unsupported("the primitive 'scan' over arrays")
        fixed, unroll = len(x) - len(eqn.outvars), max(1, min(eqn.params["unroll"], length))

        def steps(count: int, carry: Values) -> Values:
            for _ in range(count):
                carry = self.run(body, x[:fixed] + carry)
            return carry

        _, *carry = self.loop(
            [I64(0), *x[fixed:]],
            lambda state: self.builder.icmp_signed("<", state[0], I64(length // unroll)),
            lambda state: [self.builder.add(state[0], I64(1)), *steps(unroll, state[1:])],
        )
        return steps(length % unroll, carry)

    def branch(self, branches: Sequence[Any], index: ir.Value, x: Values) -> Values:
        builder = self.builder
        blocks = [builder.append_basic_block() for _ in branches]
        after = builder.append_basic_block()
        switch = builder.switch(index, blocks[-1])
        for number, block in enumerate(blocks[:-1]):
            switch.add_case(index.type(number), block)
        outcomes = []
        for block, jaxpr in zip(blocks, branches, strict=True):
            builder.position_at_end(block)
            outcomes.append((self.run(jaxpr, x), builder.block))
            builder.branch(after)
        builder.position_at_end(after)
        phis = [builder.phi(value.type) for value in outcomes[0][0]]
        for values, block in outcomes:
            for phi, value in zip(phis, values, strict=True):
                phi.add_incoming(value, block)
        return phis


class _Index:
    """A dynamic index, as a leaf of Pallas's indexer tree."""

    def __init__(self, value: ir.Value, var: Any):
        self.value, self.aval = value, var.aval
