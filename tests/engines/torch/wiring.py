"""Randomly wired modules, with a way to inject faults by hand that owes nothing to the engine."""

from copy import deepcopy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WIDTH, CLASSES = 4, 3


def _overwritten(x):
    x.relu_()
    return x


def _overwritten_by_function(x):
    functional.leaky_relu(x, 0.1, inplace=True)
    return x


def _plus(x, y):
    x += y
    return x


def _added_to(x, y):
    x.add_(y)
    return x


def _times(x, y):
    x *= y
    return x


ACTIVATIONS = (torch.tanh, torch.sigmoid, functional.relu, torch.tanh_, _overwritten, _overwritten_by_function)
SUMS = (lambda x, y: x + y, _plus, _added_to)
PRODUCTS = (lambda x, y: x * y, _times, lambda x, y: x.mul_(y))


class Wired(nn.Module):
    """A chain of random blocks, on flat rows or first on images. Each block is a function of the module and a signal.

    A block passes each layer's neurons through `neurons`, where a test can change them. It ends so that no
    later call can count as the activation of one of its layers.
    """

    def __init__(self, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        # The layers that keep the width: those that can be used again at this point, and those that took images.
        self.square, self.images = [], []
        self.change, self.blocks = None, []
        self.shared = nn.ReLU(inplace=bool(self.rng.integers(2)))
        self.image = bool(self.rng.integers(2))
        self.shape = (WIDTH, 4, 4) if self.image else (WIDTH,)
        if self.image:
            self._add_blocks()
            self.blocks.append(self._flatten())
        self._add_blocks()
        self.blocks.append(self._head())
        self.eval().requires_grad_(False)
        self.link()

    def forward(self, x):
        for block in self.blocks:
            x = block(self, x)
        return x

    def link(self):
        """Keep references to weights, outside the layers that own them."""
        weights = {name: getattr(self, name).weight for name in (*self.images, *self.square)}
        self.kept = {name: [(weight,), weight.transpose(0, 1)] for name, weight in weights.items()}
        for name, weight in weights.items():
            setattr(self, f"{name}_rows", weight[1:3])

    def twin(self, storage):
        """A deep copy, with its weights rounded as `storage=` is documented to do. Returns each weight's step too."""
        twin, steps = deepcopy(self), {}
        twin.link()
        for name, tensor in twin.named_parameters():
            if storage and tensor.ndim > 1 and storage.startswith("int"):
                largest = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
                steps[name] = (largest / (2 ** (int(storage[3:]) - 1) - 1)).expand(tensor.shape)
                tensor.copy_((tensor / steps[name]).round() * steps[name])
            elif storage and tensor.ndim > 1:
                tensor.copy_(tensor.to(getattr(torch, storage)))
        return twin, steps

    def neurons(self, name, x):
        return self.change(name, x) if self.change else x

    def _pick(self, options):
        return options[self.rng.integers(len(options))]

    def _register(self, module):
        self.add_module(name := f"m{len(self._modules)}", module)
        return name

    def _layer(self, inputs=WIDTH, outputs=WIDTH):
        """The name of a new layer, of an earlier one, or of a new one with an earlier one's weight."""
        square = inputs == outputs
        earlier = self._pick(self.square) if square and self.square else None
        if earlier and self.rng.random() < 0.2:
            return earlier
        bias, tied = bool(self.rng.random() < 0.8), earlier and self.rng.random() < 0.15
        size = getattr(self, earlier).weight.shape[-1] if tied else self._pick((1, 3))
        layer = (
            nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=bias)
            if self.image
            else nn.Linear(inputs, outputs, bias)
        )
        layer.weight.data *= 3
        name = self._register(layer)
        if tied:
            layer.weight = getattr(self, earlier).weight
        elif square:
            self.square = [*self.square, name]
        return name

    def _norm(self):
        if self.rng.random() < 0.6:
            return lambda m, x: x
        norm = self._pick(
            (nn.BatchNorm2d, lambda n: nn.GroupNorm(2, n)) if self.image else (nn.BatchNorm1d, nn.LayerNorm)
        )(WIDTH)
        for tensor in (*norm.parameters(), *norm.buffers()):
            if tensor.is_floating_point():
                tensor.data += torch.rand(WIDTH) - 0.4
        name = self._register(norm)
        return lambda m, x: getattr(m, name)(x)

    def _activation(self):
        if self.rng.random() < 0.6:
            function = self._pick(ACTIVATIONS)
            return lambda m, x: function(x)
        name = self._pick(("shared", self._register(nn.ELU(inplace=True)), self._register(nn.Sigmoid())))
        if getattr(getattr(self, name), "inplace", False) and self.rng.integers(2):
            return lambda m, x: (getattr(m, name)(x), x)[1]
        return lambda m, x: getattr(m, name)(x)

    def _add_blocks(self):
        kinds = (self._plain, self._plain, self._basic, self._residual, self._gated, self._joined, self._unactivated)
        kinds += (self._siamese, self._dropped, self._written, self._functional, self._functional)
        self.blocks += [self._pick(kinds)() for _ in range(self.rng.integers(1, 4))]

    def _plain(self, inputs=WIDTH):
        name, norm, activation = self._layer(inputs), self._norm(), self._activation()
        pool = (
            self._pick((functional.max_pool2d, functional.avg_pool2d))
            if self.image and self.rng.random() < 0.3
            else None
        )

        def block(m, x):
            x = norm(m, getattr(m, name)(x))
            return m.neurons(name, activation(m, pool(x, 3, 1, 1) if pool else x))

        return block

    def _basic(self):
        """As in a ResNet."""
        first, name, norm, activation = self._plain(), self._layer(), self._norm(), self._activation()
        skip, add = self._layer() if self.rng.integers(2) else None, self._pick(SUMS)

        def block(m, x):
            out = norm(m, getattr(m, name)(first(m, x)))
            out = add(out, m.neurons(skip, getattr(m, skip)(x)) if skip else x)
            return m.neurons(name, activation(m, out))

        return block

    def _residual(self):
        inner, add, read_again = self._plain(), self._pick(SUMS), self.rng.integers(2)
        return lambda m, x: add(x, inner(m, x)) - (0.5 * x if read_again else 0.5)

    def _gated(self):
        inner, times = self._plain(), self._pick(PRODUCTS)
        return lambda m, x: times(x, 1 + torch.tanh(inner(m, x)))

    def _joined(self):
        branch, rest = self._plain(), self._plain(2 * WIDTH)
        return lambda m, x: rest(m, torch.cat([branch(m, x), x], dim=1))

    def _unactivated(self):
        """A product comes between the layer and the activation, so its neurons end before both."""
        name, times, activation = self._layer(), self._pick(PRODUCTS), self._activation()
        dropout = self._register(nn.Dropout())

        def block(m, x):
            x = m.neurons(name, getattr(m, name)(x))
            side = 0.5 * getattr(m, dropout)(x)
            return activation(m, times(x, 1.5)) - side

        return block

    def _siamese(self):
        name, first, second = self._layer(), self._activation(), self._activation()

        def block(m, x):
            one, other = getattr(m, name)(x), getattr(m, name)(x.flip(1))
            return m.neurons(name, first(m, one)) - 0.5 * m.neurons(name, second(m, other))

        return block

    def _dropped(self):
        """A branch whose result is not used, and a layer that is never called."""
        branch = self._plain()
        self._register(nn.Linear(WIDTH, CLASSES))
        return lambda m, x: (branch(m, x), x)[1]

    def _written(self):
        how = self.rng.integers(6)

        def block(m, x):
            if how == 0:
                x[:, :2] *= -1
            elif how == 1:
                x[:, 1].mul_(2)
            elif how == 2:
                view = x.transpose(0, 1)
                x += 0.25
                return x + view.transpose(0, 1)
            elif how == 3:
                x.data.mul_(-1)
            elif how == 4:
                x = x.clone().transpose(0, 1).mul_(2).transpose(0, 1)
            else:
                x.sub_(0.25)
            return x

        return block

    def _functional(self):
        """A layer's tensors, read without a call of the layer."""
        first = self._plain() if not self.square or self.rng.integers(2) else lambda m, x: x
        name, how, image = self._pick(self.square or [self._layer()]), self.rng.integers(7), self.image

        def weight(m):
            layer = getattr(m, name)
            return (
                lambda: layer.weight,
                lambda: layer.weight.transpose(0, 1),
                lambda: next(layer.parameters()) * 0.5,
                lambda: layer.weight.detach().flip(0),
                lambda: m.kept[name][0][0],
                lambda: m.kept[name][1] * 0.5,
                lambda: getattr(m, f"{name}_rows").repeat(2, *[1] * (3 if image else 1)),
            )[how]()

        def block(m, x):
            x, layer = first(m, x), getattr(m, name)
            bias = None if layer.bias is None or how % 2 else -layer.bias
            if image:
                return torch.tanh(functional.conv2d(x, weight(m), bias, padding=layer.padding))
            return torch.tanh(functional.linear(x, weight(m), bias))

        return block

    def _flatten(self):
        self.images, self.square, self.image = self.square, [], False
        pool, rest = self._register(self._pick((nn.MaxPool2d, nn.AvgPool2d))(2)), self._plain(4 * WIDTH)
        return lambda m, x: rest(m, getattr(m, pool)(x).flatten(1))

    def _head(self):
        name, softmax = self._layer(WIDTH, CLASSES), self.rng.integers(2)

        def block(m, x):
            x = m.neurons(name, getattr(m, name)(x))
            return functional.log_softmax(x, dim=1) if softmax else x

        return block
