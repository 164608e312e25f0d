"""A program is one choice of operator, shapes, options, type, layout and route.

One in four runs against guard pages, and the rest in various instruction sets. Those on the
default route take the schedule that it picks; the others take any that can run, at random.
Where an operator has GPU kernels, one program in three takes those instead: half of them
against guard pages, and half as PTX in the simulator.
One in twelve of the rest takes the XLA forms of a GPU.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from jdnn.pallas.cpu.device import Cpu, all_schedules
from jdnn.primitive.form import Accelerator
from tests.examples import EXAMPLES, MAP, channels_first
from tests.forcing import Preferences
from tests.random_calls import DTYPES, Chooser, RandomCall, random_call
from tests.stress.variations import vary
from tests.support import CPU_MACHINES, GUARDED_GPU, HOST, SIMULATED_GPUS, GuardedCpu, moving

GUARDED_CPU = GuardedCpu(HOST, threads=3)
CPU_ROUTES = [GUARDED_CPU, "pallas", CPU_MACHINES["sse4.2"], CPU_MACHINES["wide"]]
GPU_ROUTES = [GUARDED_GPU, GUARDED_GPU, *SIMULATED_GPUS.values()]
WITH_GPU_KERNELS = {name.split()[0] for name in EXAMPLES if EXAMPLES[name].has_gpu_kernels}


@dataclasses.dataclass
class Program:
    """With a `block`, x is `Blocked` by so many channels, and the rest is channels-first."""

    call: RandomCall
    dtype: np.dtype
    layout: str
    block: int
    route: object

    @classmethod
    def of(cls, seed, route=None):
        choose = Chooser([seed, 1])
        call, dtype = vary(random_call(seed), choose), np.dtype(choose(*DTYPES))
        layouts = [("channels_last", 0), ("channels_first", 0)]
        layouts.append(("channels_first", choose(4, 8, 16)))
        layout, block = choose(*layouts) if call.kinds[0] == MAP else layouts[0]
        if route is None:
            on_gpu = call.name in WITH_GPU_KERNELS and choose(False, False, True)
            route = choose(*[choose(*CPU_ROUTES)] * 11, Accelerator())
            route = choose(*GPU_ROUTES) if on_gpu else route
        if isinstance(route, Cpu):
            order = choose.rng.permutation(all_schedules()).tolist()
            route = dataclasses.replace(route, forced=Preferences(order))
        return cls(call, dtype, layout, block, route)

    def __str__(self):
        route = self.route if isinstance(self.route, str) else type(self.route).__name__
        return f"{self.call.name} {self.call.options} {self.dtype} {self.layout} {route}"

    @property
    def rounds_samples(self):
        """Whether it may multiply `deform_conv`'s samples and cotangents in the type of x."""
        in_pairs = self.dtype == jnp.bfloat16 and self.route != Accelerator()
        return self.call.name == "deform_conv" and (in_pairs or self.route in GPU_ROUTES)

    def place(self, array, kind):
        return array if self.layout == "channels_last" else channels_first(array, kind)

    def forward(self, x, *others):
        options = {"implementation": self.route}
        if self.block:
            tag = f"nC{'dhw'[5 - x.ndim :]}{self.block}c"
            x = jdnn.to_blocked(x, tag, layout=self.layout)
            return self.call.on(jdnn, **options)(x, *others).data
        if self.layout == "channels_first":
            options["layout"] = self.layout
        return self.call.on(jdnn, **options)(x, *others)

    def results(self, arrays, cotangent):
        """The result, and then the gradients."""
        if not (wrt := self.call.wrt):
            return [self.forward(*arrays)]
        y, pull_back = jax.vjp(moving(self.forward, arrays, wrt), *(arrays[k] for k in wrt))
        return [y, *pull_back(cotangent.astype(y.dtype))]

    def on_xla(self):
        """What this program is held to. It is not rounded to integers, where a half may tip."""
        options = self.call.options
        if options.get("dtype") == np.uint8:
            options = options | {"dtype": np.float32}
        call = dataclasses.replace(self.call, options=options)
        return dataclasses.replace(self, call=call, route="xla")
