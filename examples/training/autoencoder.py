"""
A variational autoencoder
=========================

A variational autoencoder of handwritten digits, trained with Adagrad.

It draws samples from the trained model into autoencoder.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import npgrad
from npgrad import nn

LATENT, BATCH = 6, 128


class Autoencoder(nn.Module):
    def __init__(self, rng):
        self.encoder = [nn.Linear(64, 96, rng=rng), nn.Linear(96, 2 * LATENT, rng=rng)]
        self.decoder = [nn.Linear(LATENT, 96, rng=rng), nn.Linear(96, 64, rng=rng)]

    def encode(self, images):
        """The mean and the log variance of each image's code."""
        return np.split(self.encoder[1](np.tanh(self.encoder[0](images))), 2, axis=1)

    def decode(self, codes):
        """The logit of each pixel."""
        return self.decoder[1](np.tanh(self.decoder[0](codes)))


def loss(model, images, noise):
    """The negative evidence lower bound, per image."""
    mean, log_variance = model.encode(images)
    logits = model.decode(mean + np.exp(log_variance / 2) * noise)
    reconstruction = np.sum(nn.softplus(logits) - images * logits)
    divergence = np.sum(mean**2 + np.exp(log_variance) - log_variance - 1) / 2
    return (reconstruction + divergence) / len(images)


def train(steps):
    rng = np.random.default_rng(0)
    images, model = (load_digits().data > 7).astype(float), Autoencoder(rng)
    optimiser = npgrad.optim.Adagrad(model.parameters(), lr=0.08)

    def step(images, noise):
        value, gradient = npgrad.value_and_grad(loss)(model, images, noise)
        optimiser.step(gradient)
        return value.item()

    step, losses = npgrad.jit(step, strict=True), []
    for _ in (bar := trange(steps)):
        losses.append(step(rng.choice(images, BATCH), rng.normal(size=(BATCH, LATENT))))
        bar.set_postfix(loss=f"{losses[-1]:.1f}", refresh=False)
    return model, losses


def main(steps=5000):
    model, losses = train(steps)
    print(f"loss {losses[0]:.1f} at first, and {np.mean(losses[-50:]):.1f} at the end")
    codes = np.random.default_rng(1).normal(size=(72, LATENT))
    samples = nn.sigmoid(model.decode(codes)).numpy().reshape(6, 12, 8, 8)
    sheet = np.pad(samples, [(0, 0), (0, 0), (1, 1), (1, 1)]).swapaxes(1, 2).reshape(60, 120)
    plt.imsave("autoencoder.png", np.kron(sheet, np.ones((8, 8))), cmap="gray_r")
    return losses


if __name__ == "__main__":
    main()
