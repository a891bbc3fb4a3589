"""
A Neural Turing Machine
=======================

A Neural Turing Machine (Graves, Wayne and Danihelka, 2014) that learns to copy, with RMSprop.

It sees a sequence of bit vectors and a delimiter, and then has to repeat the sequence. Its
controller has no state, so it must use the memory. It draws one run into turing_machine.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from tqdm import trange

import npgrad
from npgrad import nn

BITS, SLOTS, WIDTH, HIDDEN, BATCH = 4, 12, 6, 48, 16
LENGTHS = (2, 4)  # Those that it is trained on.


class Head(nn.Module):
    """Finds a place in the memory: by content, and then by shifting."""

    def __init__(self, rng):
        self.controls = nn.Linear(HIDDEN, WIDTH + 6, rng=rng)

    def forward(self, hidden, memory, previous):
        key, strength, gate, sharpness, shift = np.split(
            self.controls(hidden), WIDTH + np.arange(4), axis=1
        )
        norms = np.sqrt(np.sum(memory**2, axis=2) * np.sum(key**2, axis=1, keepdims=True) + 1e-6)
        similarity = np.sum(memory * key[:, None], axis=2) / norms
        by_content, gate = nn.softmax(nn.softplus(strength) * similarity), nn.sigmoid(gate - 2)
        focus, shift = gate * by_content + (1 - gate) * previous, nn.softmax(shift)
        focus = sum(shift[:, i, None] * np.roll(focus, i - 1, axis=1) for i in range(3))
        return nn.softmax((1 + nn.softplus(sharpness)) * np.log(focus + 1e-12))


class Machine(nn.Module):
    def __init__(self, rng):
        self.controller = nn.Linear(BITS + 2 + WIDTH, HIDDEN, rng=rng)
        self.writer, self.reader = Head(rng), Head(rng)
        self.edits = nn.Linear(HIDDEN, 2 * WIDTH, rng=rng)
        self.out = nn.Linear(WIDTH, BITS, rng=rng)

    def forward(self, inputs):
        """The logits of the output, and where the heads were, at each time."""
        batch = inputs.shape[1]
        memory, read = np.full((batch, SLOTS, WIDTH), 1e-3), np.zeros((batch, WIDTH))
        writing = reading = np.eye(SLOTS)[np.zeros(batch, int)]
        history = []
        for x in inputs:
            hidden = np.tanh(self.controller(np.concatenate([x, read], axis=1)))
            writing = self.writer(hidden, memory, writing)
            erase, add = np.split(self.edits(hidden)[:, None], 2, axis=2)
            memory = memory + writing[..., None] * (np.tanh(add) - memory * nn.sigmoid(erase))
            reading = self.reader(hidden, memory, reading)
            read = np.sum(reading[..., None] * memory, axis=1)
            history.append((self.out(read), writing, reading))
        return [np.stack(series) for series in zip(*history, strict=True)]


def copy_task(rng, length):
    """The bits, and inputs in which one more channel marks the bits and another the delimiter."""
    bits = rng.integers(2, size=(length, BATCH, BITS)).astype(float)
    inputs = np.zeros((2 * length + 1, BATCH, BITS + 2))
    inputs[:length, :, :BITS], inputs[:length, :, -2], inputs[length, :, -1] = 2 * bits - 1, 1, 1
    return inputs, bits


def loss(machine, inputs, bits):
    logits = machine(inputs)[0][-len(bits) :]
    return np.mean(nn.softplus(logits) - bits * logits)


def train(rng, steps):
    machine = Machine(rng)
    optimiser = npgrad.optim.RMSprop(machine.parameters(), lr=1e-3, alpha=0.95, momentum=0.9)

    def step(inputs, bits):
        value, gradient = npgrad.value_and_grad(loss)(machine, inputs, bits)
        npgrad.optim.clip_grad_norm_(gradient, 1.0)
        optimiser.step(gradient)
        return value.item()

    step = npgrad.jit(step, strict=True)
    for _ in (bar := trange(steps)):
        bar.set_postfix(loss=f"{step(*copy_task(rng, rng.choice(LENGTHS))):.3f}", refresh=False)
    return machine


def main(steps=1000, length=8):
    rng = np.random.default_rng(0)
    machine, (inputs, bits) = train(rng, steps), copy_task(rng, length)
    logits, writing, reading = (series.numpy() for series in machine(inputs))
    accuracy = np.mean((logits[-length:] > 0) == bits)
    print(f"{accuracy:.1%} of the bits are right at length {length}; it trained on {LENGTHS}")

    figure, panels = plt.subplots(4, sharex=True, figsize=(6, 7), layout="constrained")
    rows = {"input": inputs, "output": nn.sigmoid(logits), "writes": writing, "reads": reading}
    for panel, (name, series) in zip(panels, rows.items(), strict=True):
        panel.imshow(series[:, 0].T, cmap="gray_r", aspect="auto")
        panel.set_ylabel(name)
    panels[-1].set_xlabel("time")
    figure.savefig("turing_machine.png")
    return accuracy


if __name__ == "__main__":
    main()
