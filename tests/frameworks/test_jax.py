"""An array that lies on several CPU devices takes the way of one on an accelerator."""

import math
import os
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gradvitals
from gradvitals_kernels import jax_arrays, summarize
from processes import ROOT, free_port
from reference import DTYPES, assert_close, hard_array
from wire import told

jax.config.update("jax_num_cpu_devices", 4)


def spread(array, *axes):
    return jax.device_put(
        array, NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), PartitionSpec(*axes))
    )


class Head(NamedTuple):
    kernel: jax.Array
    frozen: None


def loss_of(params, inputs):
    for layer in params["layers"]:
        inputs = jnp.tanh(inputs @ layer["w"] + layer["b"])
    return jnp.square(inputs @ params["head"].kernel - 1).mean()


def make_params(place):
    def normal(seed, *shape):
        return jax.random.normal(jax.random.key(seed), shape) / 3

    layers = [{"w": place(normal(i, 8, 8), "x", "y"), "b": place(normal(i, 8), "x")} for i in range(2)]
    return {"layers": layers, "head": Head(place(normal(9, 8, 1)), None)}


@pytest.mark.parametrize("place", [lambda array, *axes: array, spread], ids=["in host memory", "sharded"])
def test_a_pytree_is_named_by_path_and_has_the_norm_that_jax_gives(collector, run, place):
    update = jax.jit(lambda params, grads: jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), donate_argnums=1)
    params, norms = make_params(place), []
    with gradvitals.Agent(run, endpoint=collector.endpoint) as agent:
        for step in range(6):
            inputs = jax.random.normal(jax.random.key(step), (16, 8)) * (math.nan if step == 5 else 1)
            loss, grads = jax.value_and_grad(loss_of)(params, inputs)
            norms.append(jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(grads))))
            is_bad = norms[-1] != norms[-1]
            with jax.set_mesh(spread(jnp.ones(1)).sharding.mesh), jax.transfer_guard("disallow"):
                agent.publish(step, grads, loss=loss, skipped=is_bad)
            params = update(params, grads)
    report = collector.report(run)
    assert report["statistics"]["norm_history"] == pytest.approx(list(map(float, norms[:5])), rel=1e-6)
    assert list(report["parameters"]) == ["head.kernel", "layers.0.b", "layers.0.w", "layers.1.b", "layers.1.w"]
    assert told(report, "kind", "severity", "step", "phase") == [("non_finite", "info", 5, "forward")]
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hard_arrays_on_a_device_agree_with_float64(dtype):
    """XLA reads a subnormal value as zero, so these have none."""
    random = np.random.default_rng(0)
    arrays = [array for _ in range(150) if (array := hard_array(random, dtype)).size in (0, 1, 17, 4097, 65537)]
    for array in arrays:
        with np.errstate(invalid="ignore"):
            array[np.abs(array) < jnp.finfo(dtype).tiny] = 0
    with jax.enable_x64(dtype == np.float64):
        placed = list(map(spread, arrays))
    for summary, array in zip(summarize(placed), arrays, strict=True):
        assert_close(summary._asdict(), array)


def test_a_device_without_float64_still_counts_exactly(monkeypatch):
    monkeypatch.setattr(jax_arrays, "_WITH_FLOAT64", ())
    [summary] = summarize([spread(jnp.ones(2**24 + 2**20).at[:3].set(0))])
    assert (summary.zero_count, summary.nan_count, summary.inf_count) == (3, 0, 0)
    assert summary.norm**2 == pytest.approx(2**24 + 2**20, rel=1e-5)


def test_only_tables_leave_the_devices(monkeypatch, collector, run):
    sizes, send = [], jax_arrays.send
    monkeypatch.setattr(jax_arrays, "send", lambda array: sizes.append(array.nbytes) or send(array))
    with gradvitals.Agent(run, endpoint=collector.endpoint, payload="raw") as agent:
        agent.publish(0, [spread(jnp.ones((100, 100)), "x"), spread(jnp.full(4, 3 + 4j))])
    assert sum(sizes) == 3 * 64
    assert collector.report(run)["statistics"]["current_norm"] == pytest.approx(math.hypot(100, 10))


def test_what_has_no_gradient_is_left_out_of_a_tree_and_missing_in_a_flat_mapping(collector, run):
    grads = jax.grad(lambda tree: tree["a"]["w"].sum() * tree["count"], allow_int=True)(
        {"a": {"w": jnp.ones(4)}, "count": 3}
    )
    with gradvitals.Agent(run, endpoint=collector.endpoint) as agent:
        agent.publish(0, grads)
        assert (agent.audit(60).is_clean(), list(collector.report(run)["parameters"])) == (True, ["a.w"])
        agent.publish(1, {"a.w": [1.0, 2.0], "b": None})
        assert [one.key for one in agent.audit(60).missing_gradients] == ["b"]


def test_a_call_under_jit_and_a_bare_array_are_explained(collector, run, caplog):
    with gradvitals.Agent(run, endpoint=collector.endpoint) as agent:
        jax.jit(lambda x: agent.publish(0, {"w": x}))(jnp.ones(2))
        agent.publish(1, jnp.ones(2))
    assert "cannot read the gradient of w: it is being traced. Call this outside `jit`" in caplog.text
    assert "gradients must map names to arrays" in caplog.text


TWO_HOSTS = """
import sys, jax, numpy as np, gradvitals
from jax.sharding import Mesh, NamedSharding, PartitionSpec

address, rank, run, endpoint = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", None)  # so that any collective fails
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
mesh, values = Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "local")), np.arange(16, dtype="f4").reshape(4, 4)
specs = {"split": ("hosts", "local"), "by_host": ("hosts",), "within_host": ("local",), "replicated": ()}
tree = {name: [jax.make_array_from_callback((4, 4), NamedSharding(mesh, PartitionSpec(*spec)), values.__getitem__)]
        for name, spec in specs.items()}
with gradvitals.Agent(run, endpoint=endpoint) as agent:
    for step in range(40):
        agent.publish(step, tree)
    agent.audit(60)
"""


def test_the_shards_of_two_hosts_add_up_with_no_collective(collector, run):
    command = [sys.executable, "-c", TWO_HOSTS, f"127.0.0.1:{free_port()}"]
    ranks = [subprocess.Popen([*command, rank, run, collector.endpoint]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    report = collector.report(run)
    assert [figures["norm"] ** 2 for figures in report["parameters"].values()] == pytest.approx([1240] * 4)
    assert (report["incidents"], report["audit"]["is_clean"]) == ([], True)


def test_the_example_runs(collector, run):
    environment = os.environ | {"GRADVITALS_ENDPOINT": collector.endpoint, "GRADVITALS_RUN": run}
    subprocess.run([sys.executable, ROOT / "examples/train_jax.py"], env=environment, check=True)
    assert (collector.report(run)["step"], collector.report(run)["incidents"]) == (99, [])
