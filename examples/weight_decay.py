"""Tune a small network's weight decay by the gradient of a validation loss, through Adam."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fdiff

rng = np.random.default_rng(0)
x_train, x_test = rng.uniform(-2, 2, size=(20, 1)), np.linspace(-2, 2, 100)[:, None]
y_train, y_test = np.sin(2 * x_train) + 0.2 * rng.normal(size=(20, 1)), np.sin(2 * x_test)
start = {"in": rng.normal(size=(1, 8)), "bias": rng.normal(size=8), "out": np.zeros((8, 1))}


def error(weights, x, y):
    predicted = jnp.tanh(x @ weights["in"] + weights["bias"]) @ weights["out"]
    return jnp.mean((predicted - y) ** 2)


def validation_error(log_decay):
    size = lambda weights: sum(jnp.sum(w**2) for w in weights.values())
    loss = lambda weights: error(weights, x_train, y_train) + jnp.exp(log_decay) * size(weights)
    adam = optax.adam(optax.cosine_decay_schedule(0.05, 2000))
    # Adam stops short of a minimum, where the Hessian need not be positive definite.
    damped = fdiff.truncated(100, damping=1e-3)
    trained = fdiff.argmin(
        loss, start, method=adam, max_steps=2000, check=False, linear_solve=damped
    )
    return error(trained, x_test, y_test)


def main():
    step = jax.jit(fdiff.value_and_grad(validation_error))
    log_decay, history = np.log(0.02), []
    for _ in range(10):
        value, slope = map(float, step(log_decay))
        history.append((np.exp(log_decay), value))
        print(f"decay {history[-1][0]:.1e}: validation error {value:.4f}")
        log_decay -= 0.5 * slope / value
    return history


if __name__ == "__main__":
    main()
