"""The part of an image that a change has reached, and how the calls of a graph carry it on.

A flipped activation changes one pixel. Each convolution widens that by its kernel, so for many layers only a small
window of each image differs from the undamaged run, and only that window is computed.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from unscathed.engines.torch.neurons.paths import ACTIVATIONS
from unscathed.engines.torch.scan.graph import IDLE, TracedGraph
from unscathed.engines.torch.scan.undamaged import UndamagedBlock, padding_of

_ARITHMETIC = (operator.add, operator.iadd, operator.sub, operator.isub, operator.mul, operator.imul)
_BY_CHANNEL = ("batchnorm", "batchnorm2d", "prelu")


class Patch(NamedTuple):
    """A window of some images, of one size in all of them: `values[row, channel, y, x]` from `corners[row]` on."""

    values: torch.Tensor
    corners: torch.Tensor

    @property
    def size(self) -> torch.Tensor:
        return self.corners.new_tensor(self.values.shape[2:])

    def rows(self, keep: torch.Tensor) -> "Patch":
        return Patch(self.values[keep], self.corners[keep])


def _pixels(corners: torch.Tensor, size: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The y and the x of each window's pixels, which broadcast to (rows, height, width)."""
    ys, xs = (corners[:, axis, None] + torch.arange(int(size[axis]), device=corners.device) for axis in (0, 1))
    return ys[:, :, None], xs[:, None, :]


def cut(
    images: torch.Tensor, rows: torch.Tensor, corners: torch.Tensor, size: Any, outside: Any = None
) -> torch.Tensor:
    """A window of each of these `rows` of the images. Where it reaches past an edge, it holds `outside`."""
    (ys, xs), (height, width) = _pixels(corners, size), images.shape[2:]
    held_y, held_x = ys.clamp(0, height - 1), xs.clamp(0, width - 1)
    window = images.permute(0, 2, 3, 1)[rows[:, None, None], held_y, held_x].permute(0, 3, 1, 2)
    return window if outside is None else torch.where(((ys == held_y) & (xs == held_x))[:, None], window, outside)


def _cut_from(patch: Patch, corners: torch.Tensor, size: Any, outside: Any) -> torch.Tensor:
    return cut(patch.values, torch.arange(len(corners), device=corners.device), corners - patch.corners, size, outside)


def whole(patch: Patch, clean: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    """The whole images: the `clean` ones of the samples, with the patch written in."""
    if patch.values.shape[2:] == clean.shape[2:]:
        return patch.values
    images, rows = clean.index_select(0, samples), torch.arange(len(samples), device=samples.device)
    images.permute(0, 2, 3, 1)[rows[:, None, None], *_pixels(patch.corners, patch.size)] = patch.values.permute(
        0, 2, 3, 1
    )
    return images


def carried(block: UndamagedBlock, node: fx.Node, patches: dict[fx.Node, Patch], samples: torch.Tensor) -> Patch | None:
    """A node's patch before any clipping, from those of its changed inputs. None if it needs whole images."""
    graph, module = block.graph, block.graph.modules.get(node)
    if not graph.per_sample(node, block.clean[node]) or block.clean[node].ndim != 4:
        return None
    if _keeps_pixels_apart(graph, block.clean, node):
        return _pixel_by_pixel(block, node, patches, samples)
    if not graph.kind(node) or len(node.all_input_nodes) != 1:
        return None
    (patch,) = patches.values()
    if type(module) is nn.Conv2d and module.padding_mode == "zeros":
        return _convolved(block, node, patch, samples)
    return _pooled(block, node, patch, samples) if type(module) is nn.MaxPool2d else None


def _keeps_pixels_apart(graph: TracedGraph, clean: dict[fx.Node, Any], node: fx.Node) -> bool:
    kind = graph.kind(node)
    if not (kind in (*ACTIVATIONS, *IDLE, *_BY_CHANNEL, "add", "sub", "mul") or node.target in _ARITHMETIC):
        return False
    for each in node.all_input_nodes:
        value = clean[each]
        if graph.per_sample(each, value):
            fits = value.shape == clean[node].shape
        else:
            flat = not isinstance(value, torch.Tensor) or all(length == 1 for length in value.shape[-2:])
            fits = each not in graph.of_inputs and (flat or kind in _BY_CHANNEL)
        if not fits:
            return False
    return True


def _pixel_by_pixel(
    block: UndamagedBlock, node: fx.Node, patches: dict[fx.Node, Patch], samples: torch.Tensor
) -> Patch:
    image = samples.new_tensor(block.clean[node].shape[2:])
    first = torch.stack([patch.corners for patch in patches.values()]).amin(0)
    size = (torch.stack([patch.corners + patch.size for patch in patches.values()]).amax(0) - first).amax(0)
    corners = torch.minimum(first, image - size)

    def window(each: fx.Node) -> Any:
        patch, clean = patches.get(each), block.clean[each]
        if patch and torch.equal(patch.size, size) and torch.equal(patch.corners, corners):
            return patch.values
        if not block.graph.per_sample(each, clean):
            return clean
        around = cut(clean, samples, corners, size)
        return _cut_from(patch, corners, size, around) if patch else around

    return Patch(block.graph.compute(node, window, clipped=False), corners)


def _reach(layer: Any, padding: Any, patch: Patch, outputs: torch.Size) -> tuple[torch.Tensor, ...]:
    """The corners of a sliding layer's outputs that a patch reaches, and the corners and the size of their inputs."""
    given = layer.kernel_size, layer.stride, layer.dilation, padding, outputs
    kernel, stride, dilation, before, image = (patch.corners.new_tensor(each).expand(2) for each in given)
    span = dilation * (kernel - 1) + 1
    size = torch.minimum((patch.size + span - 2) // stride + 1, image)
    corners = torch.minimum(((patch.corners + before - span) // stride + 1).clamp(min=0), image - size)
    return corners, corners * stride - before, (size - 1) * stride + span


def _convolved(block: UndamagedBlock, node: fx.Node, patch: Patch, samples: torch.Tensor) -> Patch:
    """The change alone is convolved, so that one too small to move any sum ends here, bit for bit."""
    layer: Any = block.graph.modules[node]
    change = patch.values - cut(block.clean[node.all_input_nodes[0]], samples, patch.corners, patch.size)
    corners, starts, size = _reach(layer, padding_of(layer)[-2::-2], patch, block.clean[node].shape[2:])
    window = _cut_from(Patch(change, patch.corners), starts, size, 0.0)
    moved = functional.conv2d(
        window, block.graph.packed_weight(node), None, layer.stride, 0, layer.dilation, layer.groups
    )
    return Patch(moved.add_(cut(block.unclipped(node), samples, corners, moved.shape[2:])), corners)


def _pooled(block: UndamagedBlock, node: fx.Node, patch: Patch, samples: torch.Tensor) -> Patch:
    layer: Any = block.graph.modules[node]
    corners, starts, size = _reach(layer, layer.padding, patch, block.clean[node].shape[2:])
    window = _cut_from(
        patch, starts, size, cut(block.clean[node.all_input_nodes[0]], samples, starts, size, -torch.inf)
    )
    return Patch(functional.max_pool2d(window, layer.kernel_size, layer.stride, 0, layer.dilation), corners)
