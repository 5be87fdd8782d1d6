"""Fits a small network with JAX, and publishes each step's pytree of gradients."""

import jax
import jax.numpy as jnp

import gradvitals


def loss_of(params, inputs):
    hidden = jnp.tanh(inputs @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return jnp.square(hidden @ params["head"]["kernel"] - jnp.sin(inputs[:, :1])).mean()


@jax.jit
def train_step(params, key):
    loss, grads = jax.value_and_grad(loss_of)(params, jax.random.normal(key, (64, 8)))
    return jax.tree.map(lambda weight, grad: weight - 0.05 * grad, params, grads), loss, grads


first, second, *keys = jax.random.split(jax.random.key(0), 102)
params = {
    "hidden": {"kernel": jax.random.normal(first, (8, 32)) / 3, "bias": jnp.zeros(32)},
    "head": {"kernel": jax.random.normal(second, (32, 1)) / 6},
}
with gradvitals.Agent() as agent:
    for step, key in enumerate(keys):
        params, loss, grads = train_step(params, key)
        agent.publish(step, grads, loss=loss)
    print(f"loss {loss:.3f}, clean: {agent.audit().is_clean()}")
