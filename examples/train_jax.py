"""Fits a linear model in JAX, from numpy batches. It needs no torch.

python examples/train_jax.py dataset.csv
"""

import sys

import colfeed
import jax
import jax.numpy as jnp

SQL = """
SELECT standardize(tensor(Col4 .. Col1620 EXCLUDE (Col29))) AS features, standardize(tensor(Col29)) AS label
FROM data
"""


@jax.jit
def step(weights: jax.Array, features: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda weights: jnp.mean((features @ weights - label) ** 2))(weights)
    return weights - 0.002 * gradient, loss


def main() -> None:
    # Batches of one size, so that the step is compiled once.
    loader = colfeed.Loader(SQL, {"data": sys.argv[1]}, shuffle=True, drop_last=True, format="numpy")
    weights = jnp.zeros((*loader.schema["features"].shape, 1))
    for epoch in range(5):
        total = 0.0
        for batch in loader:
            weights, loss = step(weights, batch["features"], batch["label"])
            total += float(loss)
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")


if __name__ == "__main__":
    main()
