"""
A convolutional network
=======================

A convolutional network that reads handwritten digits, trained in the backward() style.

It draws some held-out digits, its mistakes first, into convnet.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import npgrad
from npgrad import nn

BATCH = 64


class ConvNet(nn.Module):
    def __init__(self, rng):
        self.layers = [nn.Conv2d(a, b, 3, padding=1, rng=rng) for a, b in [(1, 16), (16, 32)]]
        self.out = nn.Linear(32 * 2 * 2, 10, rng=rng)

    def forward(self, x):
        for layer in self.layers:
            x = nn.max_pool2d(np.maximum(layer(x), 0), 2)
        return self.out(x.reshape(len(x), -1))


def train(images, labels, steps):
    rng = np.random.default_rng(0)
    model = ConvNet(rng).to(dtype=np.float32)
    optimiser = npgrad.optim.AdamW(model.parameters(), lr=lambda step: 0.02 * (1 - step / steps))

    def step(images, labels):
        optimiser.zero_grad()
        loss = nn.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    step = npgrad.jit(step, strict=True)
    for _ in (bar := trange(steps)):
        batch = rng.choice(len(images), BATCH, replace=False)
        bar.set_postfix(loss=f"{step(images[batch], labels[batch]):.3f}", refresh=False)
    return model


def main(steps=500):
    digits = load_digits()
    images = (digits.images[:, None] / 8 - 1).astype(np.float32)
    seen, held_out, labels, truth = train_test_split(images, digits.target, random_state=0)
    guesses = train(seen, labels, steps)(held_out).numpy().argmax(axis=1)
    accuracy = np.mean(guesses == truth)
    print(f"{accuracy:.1%} of {len(truth)} held-out digits are right")

    figure, panels = plt.subplots(3, 8, figsize=(8, 3.6))
    for panel, i in zip(panels.flat, np.argsort(guesses == truth, stable=True), strict=False):
        panel.imshow(held_out[i, 0], cmap="gray_r")
        panel.set_title(guesses[i], color="black" if guesses[i] == truth[i] else "red")
        panel.axis("off")
    figure.savefig("convnet.png")
    return accuracy


if __name__ == "__main__":
    main()
