"""Sample a posterior with numpyro's NUTS, for a model that holds a `root`.

A reactor's steady temperature solves `x = heat * exp(x)`, which has no solution for a heat above
1/e. There the density is NaN, which NUTS rejects as a divergence and which makes numpyro draw
another start. Run it with `python -m examples.posterior`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

import fdiff

READINGS, NOISE = np.array([0.52, 0.75, 0.61, 0.43, 0.69]), 0.2


@jax.jit  # numpyro also runs the model eagerly, where a failed solve would raise.
def steady(heat):
    return fdiff.root(lambda x: x - heat * jnp.exp(x), 0.0, bounds=(0, 1))


def model():
    heat = numpyro.sample("heat", distributions.Uniform(0, 1))
    temperature = steady(heat)
    law = distributions.Normal(temperature, NOISE, validate_args=False)
    numpyro.sample("readings", law, obs=READINGS)


def main(draws=2000):
    chain = MCMC(NUTS(model), num_warmup=draws // 2, num_samples=draws, progress_bar=False)
    chain.run(jax.random.key(0))
    heats = chain.get_samples()["heat"]
    print(f"heat {heats.mean():.4f} ± {heats.std():.4f}; the largest drawn is {heats.max():.4f}")
    return heats


if __name__ == "__main__":
    main()
