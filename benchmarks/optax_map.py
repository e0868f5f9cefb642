"""The stability map of race_speed.py in optax. Prints the seconds of its first and later calls."""

import sys
import time

import jax
import numpy as np
import optax

jax.config.update("jax_enable_x64", True)


def loss(point: jax.Array) -> jax.Array:
    return (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2


def final_loss(rate: jax.Array, beta: jax.Array) -> jax.Array:
    opt = getattr(optax, sys.argv[1])(rate, beta)

    def step(_: int, carried: tuple) -> tuple:
        update, state = opt.update(jax.grad(loss)(carried[0]), carried[1])
        return carried[0] + update, state

    start = jax.numpy.array([-1.5, 2.0])
    return loss(jax.lax.fori_loop(0, 1000, step, (start, opt.init(start)))[0])


grids = np.meshgrid(np.geomspace(1e-4, 1, 64), np.linspace(0, 0.99, 64))
arguments = [jax.numpy.array(grid.ravel()) for grid in grids]  # this also starts JAX's backend
whole_map, times = jax.jit(jax.vmap(final_loss)), []
for _ in range(6):
    started = time.perf_counter()
    whole_map(*arguments).block_until_ready()
    times.append(time.perf_counter() - started)
print(times[0], np.median(times[1:]))
