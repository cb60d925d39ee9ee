"""How far a sample's activations can move before its prediction may change.

If every call from a node to the output is Lipschitz, a change of Euclidean length r at the node moves the
gap between two outputs by at most r times the product of the constants. Below the gap, the class stands.
Smooth activations allow a far tighter bound: the gradient, and a remainder that is quadratic in r.
"""

from math import prod, sqrt
from typing import Any

import torch
from torch import fx, nn

from unscathed.engines.torch.scan.graph import IDLE, RESHAPES, TracedGraph, Values

_SLOPES = {"sigmoid": 0.25, "gelu": 1.13, "silu": 1.1}
_SLOPES |= dict.fromkeys(("relu", "relu6", "tanh", "hardtanh", *IDLE, *RESHAPES), 1.0)
# Half the largest second derivative: how far an activation can leave its tangent, over the step squared.
_BENDS = {"sigmoid": 0.0482, "tanh": 0.385}
_ORDER_KEEPING = ("softmax", "logsoftmax")
# The share of a gap that is left to rounding.
_SLACK = 0.99


def radii(graph: TracedGraph, clean: Values) -> dict[fx.Node, torch.Tensor]:
    """For each node among the last such calls, the last first: a harmless length of change per sample."""
    if graph.calling.output or len(graph.nodes[-1].all_input_nodes) != 1:
        return {}
    node = graph.nodes[-1].all_input_nodes[0]
    over_classes = clean[graph.nodes[-1]].ndim == 2
    while over_classes and graph.kind(node) in _ORDER_KEEPING and _dimension(graph, node) in (1, -1):
        node = node.all_input_nodes[0]
    if not over_classes or node not in graph.layers or clean[node].ndim != 2 or clean[node].shape[1] < 2:
        return {}
    scores, weight = clean[node], graph.weight(node)
    best, winner = scores.max(dim=1)
    gaps = best[:, None] - scores
    if node in graph.clips:
        # Clipping moves each output by no more than before, but not the two of a gap alike.
        lengths = weight.norm(dim=1)
        apart = lengths[winner, None] + lengths
    else:
        winners, places = winner.unique(return_inverse=True)
        apart = torch.cdist(weight[winners].double(), weight.double()).to(weight.dtype)[places]
    radius = _SLACK * (gaps / apart).scatter_(1, winner[:, None], torch.inf).nan_to_num(0.0).amin(dim=1)
    found: Values = {}
    while True:
        node = node.all_input_nodes[0]
        if len(graph.readers(node)) != 1:
            return found
        found[node] = radius
        if not (constant := _lipschitz(graph, node)):
            return found
        radius = radius / constant


def neuron_radii(graph: TracedGraph, clean: Values, known: Values, start: fx.Node) -> torch.Tensor | None:
    """How far each output of `start` can move alone, shape (neurons, samples); None if the rest has kinks.

    `known` holds the `radii`. The work is that of one backward pass for each class.
    """
    if start not in known:
        return None
    backwards = list(known)[: list(known).index(start)]
    (last,) = graph.readers(next(iter(known)))
    if any(
        node in graph.clips
        or clean[node].ndim != 2
        or not (node in graph.layers or graph.kind(node) in (*_BENDS, *IDLE))
        for node in (last, *backwards)
    ):
        return None
    best, winner = clean[last].max(dim=1)
    weight, slope = graph.weight(last), torch.zeros_like(clean[start])
    for rival in range(len(weight)):
        gradient = weight[winner] - weight[rival]
        for node in backwards:
            if node in graph.layers:
                gradient = gradient @ graph.weight(node)
            elif (kind := graph.kind(node)) in _BENDS:
                gradient *= clean[node] * (1 - clean[node]) if kind == "sigmoid" else 1 - clean[node] ** 2
        gap = (best - clean[last][:, rival]).masked_fill_(winner == rival, 1.0)
        slope = torch.maximum(slope, gradient.abs_().div_(gap[:, None]))

    # Per unit of one neuron's change: bounds on the length of the change at a node, and on its largest entry.
    length = largest = slope.new_ones(slope.shape[1])
    bend, alone = torch.zeros_like(slope), True
    for node in reversed(backwards):
        if node in graph.layers and alone:
            length, largest = (
                length * graph.weight(node).norm(dim=0),
                largest * graph.weight(node).abs().amax(dim=0),
            )
            alone = False
        elif node in graph.layers:
            length, largest = length * _lipschitz(graph, node), length * graph.weight(node).norm(dim=1).max()
        elif (kind := graph.kind(node)) in _BENDS:
            bend += _BENDS[kind] * length * largest / known[node][:, None]
            length, largest = length * _SLOPES[kind], largest * _SLOPES[kind]
    # The change r at which slope · r + bend · r² takes up a whole gap.
    return (2 * _SLACK / (slope + (slope**2 + 4 * bend).sqrt())).nan_to_num(0.0).T.contiguous()


def _dimension(graph: TracedGraph, node: fx.Node) -> Any:
    return getattr(graph.modules.get(node), "dim", node.kwargs.get("dim", (*node.args, None)[1]))


def _lipschitz(graph: TracedGraph, node: fx.Node) -> float:
    """The most by which a call lengthens a change; 0 where that is not known."""
    kind, module = graph.kind(node), graph.modules.get(node)
    if kind in _SLOPES and (kind in RESHAPES or len(node.all_input_nodes) == 1):
        return _SLOPES[kind]
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and kind and module.running_var is not None:
        gain = 1.0 if module.weight is None else module.weight
        return float((gain * (module.running_var + module.eps).rsqrt()).abs().max())
    if node not in graph.layers:
        return 0.0
    if node not in graph.gains:
        weight = graph.weight(node)
        # A convolution reads each input once for each position of its kernel, at most.
        graph.gains[node] = _spectral_norm(weight.flatten(1)) * sqrt(prod(weight.shape[2:]))
    return graph.gains[node]


def _spectral_norm(matrix: torch.Tensor) -> float:
    """An upper bound: the 32nd root of the sum of the singular values to the 32nd power."""
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    bound, root = 1.0, 2
    for _ in range(4):
        size = float(gram.norm())
        if not 0 < size < torch.inf:
            return torch.inf
        bound *= size ** (1 / root)
        gram, root = gram / size, 2 * root
        gram = gram @ gram if root <= 16 else gram
    return bound * 1.001
