"""
Logistic regression
===================

Fit a regularised logistic regression to scikit-learn's breast-cancer data.

The loss is plain NumPy. npgrad supplies its compiled gradient to SciPy's optimiser.
"""

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer

import npgrad

Floats = NDArray[np.float64]

PENALTY = 1.0  # scikit-learn's 1 / C


def load_data() -> tuple[Floats, Floats, list[str]]:
    """The standardised features, the labels (1 is benign) and the features' names."""
    data = load_breast_cancer()
    x = (data.data - data.data.mean(axis=0)) / data.data.std(axis=0)
    return x, data.target.astype(float), list(data.feature_names)


def loss(params: Floats, x: Floats, y: Floats) -> np.float64:
    """The negative log-likelihood, plus a ridge penalty that spares the intercept."""
    weights, intercept = params[:-1], params[-1]
    logits = x @ weights + intercept
    return np.sum(np.logaddexp(0.0, logits) - y * logits) + PENALTY / 2 * np.sum(weights**2)


def fit(x: Floats, y: Floats) -> scipy.optimize.OptimizeResult:
    """Minimise the loss. The result's ``x`` holds the weights, then the intercept."""
    return scipy.optimize.minimize(
        npgrad.jit(npgrad.value_and_grad(loss)),
        np.zeros(x.shape[1] + 1),
        args=(x, y),
        jac=True,
        method="L-BFGS-B",
        tol=1e-12,
    )


def draw(logits: Floats, y: Floats) -> None:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.hist([logits[y == 0], logits[y == 1]], 50, stacked=True, label=["malignant", "benign"])
    axes.set(xlabel="fitted log odds of being benign", ylabel="samples")
    axes.legend()
    figure.savefig("logistic_regression.png")


def main() -> None:
    x, y, names = load_data()
    result = fit(x, y)
    if not result.success:
        raise SystemExit(f"the fit did not converge: {result.message}")
    weights, intercept = result.x[:-1], result.x[-1]
    accuracy = np.mean((x @ weights + intercept > 0) == y)
    print(f"{len(x)} samples, {len(names)} features")
    print(f"loss {result.fun:.4f} after {result.nfev} gradient evaluations")
    print(f"training accuracy {accuracy:.1%}")
    print("largest weights:")
    for i in np.argsort(-np.abs(weights))[:5]:
        print(f"  {names[i]:<22}{weights[i]:+.4f}")
    draw(x @ weights + intercept, y)


if __name__ == "__main__":
    main()
