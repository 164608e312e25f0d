"""`jax.checkpoint`'s policies treat jdnn's convolutions as they do `lax`'s."""

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies

from tests.examples import EXAMPLES
from tests.support import assert_close, moving

WITH_NAMES = policies.save_from_both_policies(
    policies.save_only_these_names("other"), policies.dots_saveable
)


def gradients(name, policy):
    example = EXAMPLES[name]
    layer = moving(example.call, example.arrays, example.wrt)

    def loss(arrays):
        return jnp.sin(layer(*arrays)).sum()

    return jax.jit(jax.value_and_grad(jax.checkpoint(loss, policy=policy) if policy else loss))


def arrays_of(name):
    return [EXAMPLES[name].arrays[k] for k in EXAMPLES[name].wrt]


def forward_passes(jaxpr):
    calls = [eqn.params["call"] for eqn in jaxpr.eqns if "call" in eqn.params]
    own = sum(call.title.endswith("forward") for call in calls)
    return own + sum(map(forward_passes, jax.extend.core.subjaxprs(jaxpr)))


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "deform_conv", "resample"])
def test_what_each_policy_computes_again(name):
    def passes(policy):
        return forward_passes(gradients(name, policy).trace(arrays_of(name)).jaxpr.jaxpr)

    assert passes(policies.everything_saveable) == 1
    assert passes(policies.dots_saveable) == passes(WITH_NAMES) == (2 if name == "resample" else 1)
    assert passes(policies.nothing_saveable) == 2
    assert passes(policies.dots_with_no_batch_dims_saveable) == 2
    assert passes(policies.offload_dot_with_no_batch_dims("device", "pinned_host")) == 2


@pytest.mark.parametrize("policy", [policies.dots_saveable, policies.nothing_saveable])
def test_a_policy_changes_no_gradient(policy):
    got, expected = (gradients("conv", each)(arrays_of("conv")) for each in (policy, None))
    jax.tree.map(assert_close, got, expected)
